"""Two ways to the next logits of an encoder-decoder model: all jobs' rows at once, or job by job."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutput

from ...adapters.bank import Adapter, AdapterBank
from ...kernels.memory import reserve
from ...kernels.slot_attention import SlotLists
from .layout import Attention, Function, Layout

_TRIAL_TOKENS = 3


@dataclass(eq=False)
class Rows:
    """One job's rows in the decoder: one for each live beam."""

    source: list[int]
    adapter: Adapter | None
    # Each row's tokens so far, from the decoder's start token on. All rows are equally long.
    tokens: list[list[int]]
    # The row of the last step that each one continues.
    parents: list[int] = field(default_factory=lambda: [0])


def encode(model: Any, bank: AdapterBank, jobs: list[Rows]) -> Iterator[tuple[Rows, Tensor]]:
    """Each job with its [tokens, width] encoding. Sources of like length share a padded batch."""
    # Padding costs a CPU what real tokens cost. A GPU gains more from having fewer batches.
    shortest_share = 0.9 if model.device.type == "cpu" else 0.25
    waiting = sorted(jobs, key=lambda job: -len(job.source))
    while waiting:
        width, adapter = len(waiting[0].source), waiting[0].adapter
        batch = [
            job for job in waiting if job.adapter is adapter and len(job.source) >= shortest_share * width
        ]
        waiting = [job for job in waiting if job not in batch]
        ids = torch.tensor(
            [job.source + [0] * (width - len(job.source)) for job in batch], device=model.device
        )
        mask = torch.arange(width) < torch.tensor([[len(job.source)] for job in batch])
        with bank.route([(adapter, len(batch))]):
            states = model.get_encoder()(input_ids=ids, attention_mask=mask.to(ids))[0]
        yield from ((job, each[: len(job.source)]) for job, each in zip(batch, states, strict=True))


class SoloDecoder:
    """The model's own forward pass and cache, for any architecture."""

    def __init__(self, model: Any, bank: AdapterBank) -> None:
        self.model, self.bank = model, bank
        self._states: dict[Rows, tuple[Tensor, dict[str, Any]]] = {}

    def start(self, job: Rows, encoding: Tensor) -> None:
        self._states[job] = (encoding[None], {})

    def release(self, job: Rows) -> None:
        self._states.pop(job, None)

    def logits(self, job: Rows) -> Tensor:
        (encoding, caches), device, rows = self._states[job], self.model.device, len(job.tokens)
        for cache in caches.values() if job.parents != [0] else ():
            cache.reorder_cache(torch.tensor(job.parents, device=device))
        inputs = self.model.prepare_inputs_for_generation(
            torch.tensor(job.tokens, device=device),
            next_sequence_length=1,
            encoder_outputs=BaseModelOutput(encoding.expand(rows, -1, -1)),
            use_cache=True,
            **caches,
        )
        with self.bank.route([(job.adapter, rows)]):
            output = self.model(**inputs)
        self._states[job] = (
            encoding,
            {name: each for name, each in output.items() if isinstance(each, Cache)},
        )
        return output.logits[:, -1]


@dataclass
class _Slots:
    source: np.ndarray
    # [rows, tokens]
    past: np.ndarray
    owned: list[np.ndarray]


class SharedDecoder:
    """One pass over the rows of all jobs, whatever their lengths, positions and adapters."""

    def __init__(
        self, layout: Layout, bank: AdapterBank, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.layout, self.bank, self.device = layout, bank, device
        slots = max(slots, 2 * _TRIAL_TOKENS)
        # On a CPU, pages are committed only when written, and freed slots are used again first.
        shape = (len(layout.layers), slots, 2, layout.heads, layout.head_size)
        self._pool = (
            reserve(shape, dtype) if device.type == "cpu" else torch.empty(shape, dtype=dtype, device=device)
        )
        self._free = np.arange(slots)
        self.slots_used = 0
        self._states: dict[Rows, _Slots] = {}

    def start(self, job: Rows, encoding: Tensor) -> None:
        slots = self._take(len(encoding))
        self._states[job] = _Slots(slots, np.empty((1, 0), slots.dtype), [slots])
        places = torch.from_numpy(slots).to(self.device)
        with self.bank.route([(job.adapter, len(encoding))]):
            for layer, pool in zip(self.layout.layers, self._pool, strict=True):
                pool.flatten(1).index_copy_(0, places, layer.project_source(encoding).to(pool.dtype))

    def release(self, job: Rows) -> None:
        if state := self._states.pop(job, None):
            slots = np.sort(np.concatenate(state.owned))
            self.slots_used -= len(slots)
            self._free[self.slots_used : self.slots_used + len(slots)] = slots

    def logits(self, jobs: list[Rows]) -> Tensor:
        """[rows, vocabulary]. Jobs of one adapter should be neighbours."""
        states = [self._states[job] for job in jobs]
        for job, state in zip(jobs, states, strict=True):
            state.owned.append(self._take(len(job.tokens)))
            state.past = np.concatenate([state.past[job.parents], state.owned[-1][:, None]], axis=1)
        own = SlotLists([row for state in states for row in state.past], self.device)
        cross = SlotLists([state.source for state in states for _ in state.past], self.device)
        newest = torch.from_numpy(own.slots[own.bounds[1:] - 1]).to(self.device)
        rows = [row for job in jobs for row in job.tokens]
        tokens, positions = torch.tensor([(row[-1], len(row) - 1) for row in rows], device=self.device).T
        with self.bank.route([(job.adapter, len(job.tokens)) for job in jobs]):
            hidden = self.layout.embed(tokens, positions)
            for layer, pool in zip(self.layout.layers, self._pool, strict=True):
                hidden = self._sublayer(hidden, layer.own.norm, self._attend, layer.own, pool, own, newest)
                hidden = self._sublayer(hidden, layer.cross.norm, self._attend, layer.cross, pool, cross)
                hidden = self._sublayer(hidden, layer.norm, layer.feed_forward)
            return self.layout.logits(hidden)

    def _take(self, count: int) -> np.ndarray:
        self.slots_used += count
        return self._free[self.slots_used - count : self.slots_used].copy()

    def _sublayer(self, hidden: Tensor, norm: Function, function: Any, *arguments: Any) -> Tensor:
        if self.layout.norms_first:
            return hidden + function(norm(hidden), *arguments)
        return norm(hidden + function(hidden, *arguments))

    def _attend(
        self,
        hidden: Tensor,
        attention: Attention,
        pool: Tensor,
        slots: SlotLists,
        newest: Tensor | None = None,
    ) -> Tensor:
        parts = attention.project(hidden).view(len(hidden), -1, *pool.shape[2:])
        if newest is not None:
            pool.index_copy_(0, newest, parts[:, 1:].to(pool.dtype))
        return attention.output(slots.attend(parts[:, 0], pool, attention.scale, attention.bias).flatten(1))


def agree(shared: SharedDecoder, solo: SoloDecoder) -> bool:
    """Whether a few steps give the model's own logits. This also compiles the kernels."""
    tokens = list(range(4, 4 + _TRIAL_TOKENS))
    [(job, encoding)] = encode(solo.model, solo.bank, [Rows(tokens, None, [[]])])
    tolerance = 0.01 if solo.model.dtype == torch.float32 else 0.1
    shared.start(job, encoding)
    solo.start(job, encoding)
    differs = False
    for token in tokens:
        job.tokens[0].append(token)
        own, found = solo.logits(job).float(), shared.logits([job]).float()
        differs |= bool((found - own).norm() > tolerance * own.norm())
    shared.release(job)
    solo.release(job)
    return not differs
