"""What a model's generation_config.json says, for the options that a request leaves out."""

import secrets
from typing import TYPE_CHECKING, Any

import torch
import transformers

from ..engine.sampling import Processor, SamplingParams
from ..errors import ModelError

if TYPE_CHECKING:
    from ..tasks.generation_options import DecodingOptions

DEFAULT_MAX_TOKENS = 256
# transformers' top_k for a config that samples and names none.
_USUAL_TOP_K = 50
# Settings that would change the answer and are not applied, with the values at which they do nothing.
_UNSUPPORTED = {
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "force_words_ids": None,
    "constraints": None,
    "num_beam_groups": 1,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def stop_tokens(config: Any, tokenizer: Any) -> frozenset[int]:
    ends = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    return frozenset([ends] if isinstance(ends, int) else ends or ())


class GenerationDefaults:
    """`also_unsupported` names more settings that the task cannot honour, each with its neutral value."""

    def __init__(self, config: Any, tokenizer: Any, device: torch.device, **also_unsupported: Any) -> None:
        unsupported = _UNSUPPORTED | also_unsupported | (_UNSUPPORTED_IN_SAMPLING if config.do_sample else {})
        for name, neutral in unsupported.items():
            if (value := getattr(config, name, None)) not in (None, neutral):
                raise ModelError(
                    f"generation_config.json sets {name}={value}, which Marula cannot apply; remove it"
                )
        self.config, self._device = config, device
        self.stop_tokens = stop_tokens(config, tokenizer)

    def stop_strings(self, options: "DecodingOptions") -> list[str]:
        own = self.config.stop_strings or []
        return options.stop + ([own] if isinstance(own, str) else list(own))

    def sampling(self, options: "DecodingOptions", processors: list[Processor]) -> SamplingParams:
        """A request that sets a filter wants sampling, even from a model that is greedy by default."""
        config = self.config
        samples = config.do_sample or (options.top_p or 1) < 1 or (options.top_k or 0) > 0 or options.min_p

        def chosen(name: str, neutral: Any) -> Any:
            return next(
                each for each in (getattr(options, name), getattr(config, name), neutral) if each is not None
            )

        return SamplingParams(
            temperature=chosen("temperature", 1) if samples else options.temperature or 0,
            top_p=chosen("top_p", 1),
            top_k=max(0, chosen("top_k", _USUAL_TOP_K if config.do_sample else 0)),
            min_p=chosen("min_p", 0),
            repetition_penalty=chosen("repetition_penalty", 1),
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            seed=secrets.randbits(64) if options.seed is None else options.seed,
            logprobs=options.logprobs,
            processors=tuple(processors),
        )

    def processors(self, source: list[int], start: int, max_tokens: int) -> list[Processor]:
        """transformers' own processors for the config's rules, in the order of `generate`.

        `source` is the prompt, or the encoder's input. `start` tokens come before the first chosen one.
        """
        config, device, ends = self.config, self._device, sorted(self.stop_tokens)
        made: list[Processor] = []
        if config.sequence_bias:
            made.append(transformers.SequenceBiasLogitsProcessor(config.sequence_bias))
        if (penalty := config.encoder_repetition_penalty or 1) != 1:
            ids = torch.tensor([source], device=device)
            made.append(transformers.EncoderRepetitionPenaltyLogitsProcessor(penalty, ids))
        if config.no_repeat_ngram_size:
            made.append(transformers.NoRepeatNGramLogitsProcessor(config.no_repeat_ngram_size))
        if size := config.encoder_no_repeat_ngram_size:
            made.append(
                transformers.EncoderNoRepeatNGramLogitsProcessor(size, torch.tensor([source], device=device))
            )
        if config.bad_words_ids:
            made.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, ends or None))
        shortest = config.min_length if config.min_new_tokens is None else start + config.min_new_tokens
        if ends and (shortest or 0) > start:
            made.append(transformers.MinLengthLogitsProcessor(shortest, ends, device))
        if config.forced_bos_token_id is not None:
            made.append(transformers.ForcedBOSTokenLogitsProcessor(config.forced_bos_token_id))
        if (last := config.forced_eos_token_id) is not None:
            made.append(transformers.ForcedEOSTokenLogitsProcessor(start + max_tokens, last, device))
        if decay := config.exponential_decay_length_penalty:
            made.append(transformers.ExponentialDecayLengthPenalty(decay, ends, start))
        if config.suppress_tokens:
            made.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens, device))
        if config.begin_suppress_tokens:
            begin = start + (start == 1 and config.forced_bos_token_id is not None)
            made.append(
                transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin, device)
            )
        return made
