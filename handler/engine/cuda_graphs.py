"""CUDA graphs: a step of a few hundred rows takes less time on the GPU than launching its kernels does.

A step is padded to the next of a few shapes, copied into one fixed buffer, and replayed.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..devices import made_current
from ..kernels.interface import ADAPTER_RUN, BLOCK, PackedBatch
from .batching import HostBatch
from .fused_model import FusedModel
from .sizing import Sizes

_ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 512, 32), *range(512, 1025, 64))
# A step with more different adapters than this runs without a graph.
_ADAPTERS = 64


@dataclass(frozen=True)
class _Shape:
    rows: int
    # Whether there are prompts among the rows.
    prompts: bool
    adapters: bool


@dataclass
class _Recording:
    replay: Callable[[], None]
    batch: PackedBatch
    hidden: Tensor


def record(work: Callable[[], Tensor], pool: Any) -> tuple[Callable[[], None], Tensor]:
    """A function that repeats `work`, and the tensor that it then fills. `work` must have run once before."""
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also empty the allocator's cache each time, which takes longer than recording.
    with torch.cuda.stream(_recording_stream(torch.cuda.current_device())):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = work()
        finally:
            graph.capture_end()
    return graph.replay, result


@functools.cache
def _recording_stream(device: int) -> torch.cuda.Stream:
    """Graphs share a pool's memory only if they were recorded on one stream."""
    return torch.cuda.Stream(device)


class Graphs:
    """`sequences` is the most that run together. Shapes without adapters are recorded at once."""

    def __init__(self, model: FusedModel, device: torch.device, sequences: int, sizes: Sizes) -> None:
        self._model = model
        self._logit_rows = max(sequences, sizes.speculation_budget)
        table = sequences * (sizes.context_length // BLOCK + 1)
        self._buffer = torch.zeros(table + 32 * _ROW_COUNTS[-1], dtype=torch.int32, device=device)
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self._recordings: dict[_Shape, _Recording] = {}
        self._adapter_ranks: tuple[int, ...] = ()
        nothing = HostBatch([], [], [], [0], [], [], [], [], 1, 0)
        with made_current(device):
            # The largest first, so that the others fit in the memory that it leaves in the pool.
            for rows in reversed(_ROW_COUNTS):
                if rows > model.backend.SHORT_RUN:
                    self._load(nothing, _Shape(rows, prompts=True, adapters=False))
                if rows <= self._logit_rows:
                    self._load(nothing, _Shape(rows, prompts=False, adapters=False))

    def run(self, batch: HostBatch) -> Tensor | None:
        """The batch's logits, or None if no graph fits it."""
        index = bisect_left(_ROW_COUNTS, len(batch.tokens))
        if index == len(_ROW_COUNTS):
            return None
        if batch.adapter_runs and self._adapter_ranks != self._model.adapter_ranks:
            self._adapter_ranks = self._model.adapter_ranks
            self._recordings = {shape: each for shape, each in self._recordings.items() if not shape.adapters}
        prompts = len(batch.logit_rows) < len(batch.tokens)
        recording = self._load(batch, _Shape(_ROW_COUNTS[index], prompts, bool(batch.adapter_runs)))
        if recording is None:
            return None
        recording.replay()
        return self._model.logits(recording.hidden[: len(batch.logit_rows)], recording.batch)

    def _load(self, batch: HostBatch, shape: _Shape) -> _Recording | None:
        """Put the batch in the buffer, and return the graph that reads it there."""
        padded = self._pad(batch, shape)
        if padded is None:
            return None
        flat = padded.flatten()
        self._buffer[: len(flat)].copy_(flat, non_blocking=True)
        if shape not in self._recordings:
            packed = padded.view(self._buffer)
            self._model.hidden(packed)
            replay, hidden = record(lambda: self._model.hidden(packed), self._pool)
            self._recordings[shape] = _Recording(replay, packed, hidden)
        return self._recordings[shape]

    def _pad(self, batch: HostBatch, shape: _Shape) -> HostBatch | None:
        rows = shape.rows
        # With prompts there are always fewer logit rows than rows, so the graph always selects them.
        logit_rows = min(rows - 1, self._logit_rows) if shape.prompts else rows
        singles = min(rows, self._logit_rows) if shape.prompts else rows
        long_tiles = 2 + rows // 16 if shape.prompts else 0
        runs = min(rows, _ADAPTERS + rows // ADAPTER_RUN) if shape.adapters else 0
        split = 3 * batch.single_tiles
        wanted = [
            (batch.tokens, rows, 0),
            (batch.positions, rows, 0),
            (batch.slots, rows, -1),
            (batch.tiles[:split], 3 * singles, 0),
            (batch.tiles[split:], 3 * long_tiles, 0),
            (batch.logit_rows, logit_rows, 0),
            (batch.adapter_runs, 3 * runs, 0),
            (batch.logit_adapter_runs, 3 * runs, 0),
        ]
        if any(len(values) > size for values, size, _ in wanted):
            return None
        tokens, positions, slots, short, long, *rest = (
            values + [filler] * (size - len(values)) for values, size, filler in wanted
        )
        logits, adapter_runs, logit_runs = rest
        return HostBatch(
            tokens,
            positions,
            slots,
            batch.block_table,
            short + long,
            logits,
            adapter_runs,
            logit_runs,
            1,
            singles,
        )
