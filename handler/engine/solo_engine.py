"""Encoder-decoders that the paged engine cannot run take turns on the model's own forward pass and cache."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from ..adapters.bank import AdapterBank
from ..messages import Json
from .sampling import Draw, SampledToken, sample
from .sequence import Sequence

# Each running sequence holds a cache of its own, which nothing else bounds.
_MAX_RUNNING = 8


@dataclass
class _State:
    encoding: Tensor
    caches: dict[str, Any] = field(default_factory=dict)


class SoloEngine:
    def __init__(self, model: Any, bank: AdapterBank, context_length: int, reason: str) -> None:
        self.context_length = context_length
        self._model, self._bank, self._reason = model, bank, reason
        self._states: dict[Sequence, _State | None] = {}

    def check_room(self, sequence: Sequence) -> None:
        """Its cache grows as it needs to."""

    def add(self, sequence: Sequence) -> None:
        self._states[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self._states.pop(sequence, None)

    def update_adapters(self) -> None:
        """The bank's hooks are all that it needs."""

    def describe(self) -> Json:
        return {"path": "generate", "cuda_graphs": False, "reason": self._reason}

    def stats(self) -> dict[str, float]:
        return {"engine_fallback": 1, "sequences_waiting": max(0, len(self._states) - _MAX_RUNNING)}

    @torch.inference_mode()
    def step(self) -> list[tuple[Sequence, list[SampledToken]]]:
        advanced = [(sequence, self._advance(sequence)) for sequence in list(self._states)[:_MAX_RUNNING]]
        return [(sequence, tokens) for sequence, tokens in advanced if tokens]

    def _advance(self, sequence: Sequence) -> list[SampledToken]:
        search = sequence.beam_search
        rows = [beam.tokens for beam in search.live] if search else [sequence.tokens]
        with self._bank.route([(sequence.adapter, len(rows))]):
            logits = self._logits(sequence, rows, search.parents if search else [0])
        if search:
            return search.advance(logits)
        [sampled] = sample(logits, [Draw(sequence.sampling, sequence.tokens, sequence.prompt_length)])
        sequence.tokens.append(sampled.token or 0)
        return [sampled]

    def _logits(self, sequence: Sequence, rows: list[list[int]], parents: list[int]) -> Tensor:
        model, state = self._model, self._states[sequence]
        if state is None:
            sequence.started_at = time.monotonic()
            source = torch.tensor([sequence.source], device=model.device)
            state = self._states[sequence] = _State(model.get_encoder()(input_ids=source)[0])
        for cache in state.caches.values() if parents != [0] else ():
            cache.reorder_cache(torch.tensor(parents, device=model.device))
        inputs = model.prepare_inputs_for_generation(
            torch.tensor(rows, device=model.device),
            next_sequence_length=1,
            encoder_outputs=BaseModelOutput(state.encoding.expand(len(rows), -1, -1)),
            use_cache=True,
            **state.caches,
        )
        output = model(**inputs)
        state.caches = {name: each for name, each in output.items() if isinstance(each, Cache)}
        logits: Tensor = output.logits[:, -1]
        return logits
