"""A seq2seq request: its options and its checks against the model."""

import copy
from dataclasses import dataclass, replace
from typing import Any

from pydantic import Field

from ...adapters.bank import Adapter
from ...adapters.base_model import features
from ...engine.beam_search import BeamSearch
from ...engine.sampling import SampledToken
from ...engine.sequence import Sequence
from ...errors import BadRequest, ModelError
from ...messages import Event, Json
from ...models.context_length import seq2seq_length
from ...text.generation_defaults import DEFAULT_MAX_TOKENS, GenerationDefaults
from ..answer import Answer
from ..base import Job
from ..generation_options import DecodingOptions
from .languages import Languages

MAX_BEAMS = 16
_MOST_CHARACTERS_A_TOKEN = 64


class Seq2SeqOptions(DecodingOptions):
    prompt: str
    # As in transformers, it counts the decoder's start token. `max_tokens` wins over it.
    max_length: int | None = Field(None, ge=2)
    source_lang: str | None = Field(None, max_length=64)
    target_lang: str | None = Field(None, max_length=64)
    num_beams: int | None = Field(None, ge=1, le=MAX_BEAMS)
    # Cut a prompt that is longer than the model reads, where it would be refused.
    truncate: bool = False


@dataclass(eq=False)
class Seq2SeqWork:
    sequence: Sequence
    answer: Answer
    forces_end: bool

    def take(self, job: Job, sampled: list[SampledToken]) -> Event | None:
        event = self.answer.extend(job, sampled)
        if (
            event
            and event.result
            and self.forces_end
            and self.answer.completion_tokens == self.sequence.max_tokens
        ):
            # That end token was forced on it: the answer was cut.
            event.result["finish_reason"] = "length"
        return event


class Reader:
    """Turns options into work, for the base model or for an adapter that has its own tokenizer or config."""

    def __init__(self, model: Any, tokenizer: Any, config: Any, max_model_len: int | None) -> None:
        if (config.num_beams or 1) > MAX_BEAMS:
            raise ModelError(
                f"generation_config.json asks for {config.num_beams} beams; the limit is {MAX_BEAMS}"
            )
        if config.decoder_start_token_id is None and config.bos_token_id is None:
            raise ModelError(
                "the model's configs give no decoder_start_token_id; add it to generation_config.json"
            )
        self.tokenizer = tokenizer
        self.defaults = GenerationDefaults(config, tokenizer, model.device)
        self.languages = Languages(tokenizer, config)
        self.vocabulary: int = len(model.get_input_embeddings().weight)
        self._output_size = features(model.get_output_embeddings())[0]
        self.input_limit = seq2seq_length(model.config, "encoder", max_model_len)
        self.output_limit = seq2seq_length(model.config, "decoder", max_model_len)

    def describe(self) -> Json:
        return {
            "chat": False,
            "context_length": self.input_limit,
            "max_output_tokens": self.output_limit,
            "languages": self.languages.names,
            "takes_source_lang": self.languages.takes_source,
        }

    def read(self, options: Seq2SeqOptions, adapter: Adapter | None) -> Seq2SeqWork:
        longest = _MOST_CHARACTERS_A_TOKEN * self.input_limit
        if (size := len(options.prompt)) > longest and not options.truncate:
            raise BadRequest(
                f"it has {size} characters, and the model reads {self.input_limit} tokens", "prompt"
            )
        keeps_end = self.tokenizer.truncation_side == "left"
        prompt = options.prompt[-longest:] if keeps_end else options.prompt[:longest]
        limit = self.input_limit if options.truncate else None
        source = self.languages.source(prompt, options.source_lang, options.target_lang, limit)
        self._check(source.tokens, adapter)
        defaults = copy.copy(self.defaults)
        config = defaults.config = copy.copy(defaults.config)
        vars(config).update(source.generation)

        max_tokens = self._max_tokens(options)
        sampling = defaults.sampling(options, defaults.processors(source.tokens, 1, max_tokens))
        width = options.num_beams or (1 if sampling.temperature else config.num_beams or 1)
        if width > 1 and sampling.temperature:
            if options.temperature or options.top_p or options.top_k or options.min_p:
                raise BadRequest(
                    "beams do not sample; leave out temperature, top_p, top_k and min_p", "num_beams"
                )
            sampling = replace(sampling, temperature=0)
        ends = frozenset() if options.ignore_eos else defaults.stop_tokens
        start = (
            config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
        )
        sampling = replace(sampling, vocabulary=(adapter and adapter.output_size) or self._output_size)
        search = BeamSearch([start], width, max_tokens, ends, sampling, config) if width > 1 else None
        return Seq2SeqWork(
            Sequence([start], max_tokens, sampling, adapter, source=source.tokens, beam_search=search),
            Answer(self.tokenizer, len(source.tokens), max_tokens, ends, defaults.stop_strings(options)),
            forces_end=config.forced_eos_token_id is not None,
        )

    def _check(self, tokens: list[int], adapter: Adapter | None) -> None:
        if not tokens:
            raise BadRequest("it holds no tokens", "prompt")
        if len(tokens) > self.input_limit:
            raise BadRequest(f"it has {len(tokens)} tokens, and the model reads {self.input_limit}", "prompt")
        if max(tokens) >= ((adapter and adapter.input_size) or self.vocabulary):
            raise BadRequest("it holds a token that the tokenizer knows and the model does not", "prompt")

    def _max_tokens(self, options: Seq2SeqOptions) -> int:
        if options.max_tokens and options.max_tokens > self.output_limit:
            reason = f"it is {options.max_tokens}, and the model writes at most {self.output_limit}"
            raise BadRequest(reason, "max_tokens")
        config = self.defaults.config
        usual = config.max_new_tokens or (config.max_length or 1) - 1 or DEFAULT_MAX_TOKENS
        wanted = options.max_length - 1 if options.max_length else usual
        return options.max_tokens or min(wanted, self.output_limit)
