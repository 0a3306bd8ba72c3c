"""Models that the paged engine cannot run go through transformers' `generate`, in padded groups."""

import inspect
import threading
import time
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..adapters.bank import AdapterBank
from ..messages import Json
from .sampling import Draw, SampledToken, sample, token_logprobs
from .scheduler import MAX_SCORED_ROWS
from .sequence import Sequence

# Arrivals wait this many steps for company, unless nothing is running.
_GATHERING_STEPS = 16
_MAX_PADDED_TOKENS = 8192


class _Cancelled(Exception):
    pass


class Generation:
    """One call of `generate`, advanced a token at a time. It has a thread only because it cannot yield."""

    def __init__(self, model: Any, prompts: list[list[int]], max_tokens: int) -> None:
        self._tokens: SimpleQueue[list[int] | None] = SimpleQueue()
        self._logits: SimpleQueue[Tensor | Exception] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, args=(model, prompts, max_tokens), daemon=True)

    def advance(self, tokens: list[int] | None = None) -> Tensor:
        """Each row's next logits. From the second call on, `tokens` is what was chosen from the last."""
        if tokens is None:
            self._thread.start()
        else:
            self._tokens.put(tokens)
        if isinstance(logits := self._logits.get(), Exception):
            raise logits
        return logits

    def close(self) -> None:
        self._tokens.put(None)
        if self._thread.is_alive():
            self._thread.join()

    def _run(self, model: Any, prompts: list[list[int]], max_tokens: int) -> None:
        width = max(map(len, prompts))
        try:
            ids = [[0] * (width - len(prompt)) + prompt for prompt in prompts]
            mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
            model.generate(
                input_ids=torch.tensor(ids, device=model.device),
                attention_mask=torch.tensor(mask, device=model.device),
                max_new_tokens=max_tokens,
                logits_processor=[self._hand_over],
            )
        except Exception as error:
            self._logits.put(error)

    def _hand_over(self, _: Tensor, logits: Tensor) -> Tensor:
        self._logits.put(logits)
        if (tokens := self._tokens.get()) is None:
            raise _Cancelled
        return torch.zeros_like(logits).scatter_(1, torch.tensor(tokens, device=logits.device)[:, None], 1)


def _is_dynamic_rope(module: Any) -> bool:
    return getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_max_seq_len")


def leave_sampling_to_marula(model: Any) -> None:
    """With no stop token and no rule of its own, `generate` only runs the model."""
    model.generation_config = GenerationConfig(use_cache=True, do_sample=False)


class GenerateEngine:
    """With `batches`, sequences may be padded into a group. With `interleaves`, groups may take turns."""

    def __init__(
        self,
        model: Any,
        bank: AdapterBank,
        context_length: int,
        batches: bool,
        interleaves: bool,
        reason: str,
    ) -> None:
        self.context_length = context_length
        self._model, self._bank, self._batches, self._reason = model, bank, batches, reason
        self._interleaves = interleaves
        self._dynamic_ropes = [m for m in model.modules() if _is_dynamic_rope(m)]
        self._waiting: list[Sequence] = []
        self._waited = 0
        self._groups: dict[Generation, list[Sequence]] = {}
        self._live: dict[Sequence, Generation] = {}

    def check_room(self, sequence: Sequence) -> None:
        """Its cache grows as it needs to."""

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        generation = self._live.pop(sequence, None)
        if generation is None:
            self._waiting.remove(sequence)
        elif self._live.keys().isdisjoint(self._groups[generation]):
            del self._groups[generation]
            generation.close()

    def update_adapters(self) -> None:
        """The bank's hooks are all that it needs."""

    def describe(self) -> Json:
        return {"path": "generate", "cuda_graphs": False, "reason": self._reason}

    def stats(self) -> dict[str, float]:
        return {"engine_fallback": 1, "sequences_waiting": len(self._waiting)}

    def step(self) -> list[tuple[Sequence, list[SampledToken]]]:
        self._waited = self._waited + 1 if self._waiting else 0
        may_join = self._interleaves and (not self._batches or self._waited >= _GATHERING_STEPS)
        if self._waiting and (may_join or not self._groups):
            self._start_group()
        return [each for generation in self._groups for each in self._advance(generation)]

    def _start_group(self) -> None:
        group = [self._waiting.pop(0)]
        while self._waiting and self._may_share([*group, self._waiting[0]]):
            group.append(self._waiting.pop(0))
        for sequence in group:
            sequence.started_at = time.monotonic()
            self._score_prompt(sequence)
        prompts = [list(sequence.tokens) for sequence in group]
        generation = Generation(self._model, prompts, max(sequence.max_tokens for sequence in group))
        self._groups[generation] = group
        self._live |= dict.fromkeys(group, generation)

    @torch.inference_mode()
    def _score_prompt(self, sequence: Sequence) -> None:
        """One pass for each piece of the prompt, so that its logits are never all held at once."""
        scores, sampling = sequence.prompt_logprobs, sequence.sampling
        keeps_some = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        while scores is not None and sequence.needs_scores:
            following = sequence.tokens[len(scores) + 1 : len(scores) + 1 + MAX_SCORED_ROWS]
            ids = torch.tensor([sequence.tokens[: len(scores) + len(following)]], device=self._model.device)
            fewer = {"logits_to_keep": len(following)} if keeps_some else {}
            self._reset_rope()
            with self._bank.route([(sequence.adapter, 1)]):
                logits = self._model(input_ids=ids, use_cache=False, **fewer).logits[0, -len(following) :]
            scores += token_logprobs(logits[:, : sampling.vocabulary], following, sampling.logprobs or 0)

    def _reset_rope(self) -> None:
        """Dynamic RoPE keeps the scaling of the longest sequence that it has seen, whoever sent that."""
        for rope in self._dynamic_ropes:
            rope.inv_freq, rope.max_seq_len_cached = rope.original_inv_freq, rope.original_max_seq_len

    def _may_share(self, group: list[Sequence]) -> bool:
        """A finished row runs on to the group's end, so it too must stay within the context."""
        width = max(each.prompt_length for each in group)
        return (
            self._batches
            and all(each.adapter is None or each.adapter.mixes_when_padded for each in group)
            and width + max(each.max_tokens for each in group) <= self.context_length
            and width * len(group) <= _MAX_PADDED_TOKENS
        )

    def _advance(self, generation: Generation) -> list[tuple[Sequence, list[SampledToken]]]:
        group = self._groups[generation]
        live = {row: sequence for row, sequence in enumerate(group) if sequence in self._live}
        started = any(len(sequence.tokens) > sequence.prompt_length for sequence in live.values())
        tokens = [live[row].tokens[-1] if row in live else 0 for row in range(len(group))]
        self._reset_rope()
        with self._bank.route((each.adapter if row in live else None, 1) for row, each in enumerate(group)):
            logits = generation.advance(tokens if started else None)
        draws = [Draw(each.sampling, each.tokens, each.prompt_length) for each in live.values()]
        sampled = sample(logits[list(live)], draws)
        for sequence, each in zip(live.values(), sampled, strict=True):
            if each.token is not None:
                sequence.tokens.append(each.token)
        return [(sequence, [each]) for sequence, each in zip(live.values(), sampled, strict=True)]
