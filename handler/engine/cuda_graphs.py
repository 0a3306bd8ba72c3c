"""CUDA graphs: a step of a few hundred rows takes less time on the GPU than launching its kernels does.

A step is padded to the next of a few shapes, copied into one fixed buffer, and replayed. Every graph is
captured ahead of traffic. A step that fits none runs eagerly.
"""

import functools
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..devices import made_current
from ..kernels.interface import ADAPTER_RUN
from ..models.paged_model import PagedModel
from .step import Step

ROW_COUNTS = (1, 2, 4, 8, 16, 24, 32, *range(48, 128, 16), *range(128, 512, 32), *range(512, 1024, 64))
ROW_COUNTS += tuple(range(1024, 2305, 256))
# A step with more different adapters than this runs eagerly.
_MAX_ADAPTERS = 64
_LOWEST_RANK = 16


@dataclass(frozen=True)
class GraphShape:
    rows: int
    prefill: bool
    # The highest rank that its LoRA kernels take, or 0 if it has none.
    lora_rank: int


def capture(work: Callable[[], object], pool: Any) -> Callable[[], None]:
    """A function that repeats `work`, which must have run once before."""
    graph = torch.cuda.CUDAGraph()
    # torch.cuda.graph would also empty the allocator's cache each time, which takes longer than capturing.
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            with _refusing_to_synchronize():
                work()
        finally:
            graph.capture_end()
    return graph.replay


@contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """A host read then raises before CUDA sees it. Otherwise it would void the capture, which cannot end."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@functools.cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """Graphs share a pool's memory only if they were captured on one stream."""
    return torch.cuda.Stream(device)


def padding_step(model: PagedModel, shape: GraphShape, max_logit_rows: int) -> Step:
    """A step of this shape that is all padding, and so touches no cache."""
    step = Step().padded(_list_lengths(model, shape, max_logit_rows))
    assert step
    return step


def _list_lengths(model: PagedModel, shape: GraphShape, max_logit_rows: int) -> dict[str, int]:
    rows, sequences = shape.rows, min(shape.rows, max_logit_rows)
    adapter_runs = min(rows, _MAX_ADAPTERS + rows // ADAPTER_RUN) if shape.lora_rank else 0
    return dict.fromkeys(
        ("tokens", "positions", "kv_lengths", "table_offsets", "source_lengths", "rope_lengths"), rows
    ) | {
        "position_ids": rows * model.position_axes,
        "decode_tiles": 2 * sequences,
        "prefill_tiles": 2 * (2 + rows // 16) if shape.prefill else 0,
        "state_runs": 3 * sequences if model.state_layers else 0,
        "save_slots": rows if model.state_layers else 0,
        # In prefill there are always fewer logit rows than rows, so the graph always selects them.
        "logit_rows": min(rows - 1, sequences) if shape.prefill else rows,
        "adapter_runs": 3 * adapter_runs,
        "logit_adapter_runs": 3 * adapter_runs,
    }


class CudaGraphs:
    def __init__(self, model: PagedModel, max_rows: int, max_logit_rows: int) -> None:
        self._model, self._device = model, model.devices[0]
        self._row_counts = ROW_COUNTS[: bisect_left(ROW_COUNTS, max_rows) + 1]
        self._max_logit_rows = ROW_COUNTS[min(bisect_left(ROW_COUNTS, max_logit_rows), len(ROW_COUNTS) - 1)]
        largest = padding_step(model, GraphShape(self._row_counts[-1], True, 1), self._max_logit_rows)
        self._inputs = largest.flatten().to(self._device)
        # One for all graphs, since each would otherwise hold its own for good.
        self._logits: Tensor | None = None
        self._pool = torch.cuda.graph_pool_handle() if self._device.type == "cuda" else None
        self.replays: dict[GraphShape, Callable[[], None]] = {}
        self._with_lora: list[bool] = []
        self._capture_all(0)

    def cover_adapters(self, ranks: Iterable[int]) -> None:
        """Capture what LoRAs of these ranks need, unless that has been done."""
        with_lora = [projection.has_lora for projection in self._model.projections.all]
        if with_lora != self._with_lora:
            self._with_lora = with_lora
            self.replays = {shape: replay for shape, replay in self.replays.items() if not shape.lora_rank}
        for rank in sorted({_rank_class(rank) for rank in ranks}, reverse=True):
            self._capture_all(rank)

    def run(self, step: Step, lora_rank: int) -> Tensor | None:
        """The step's logits, which the next step overwrites, or None if no graph fits it."""
        index = bisect_left(self._row_counts, len(step.tokens))
        if index == len(self._row_counts):
            return None
        prefill = bool(step.prefill_tiles) or len(step.logit_rows) < len(step.tokens)
        shape = GraphShape(self._row_counts[index], prefill, _rank_class(lora_rank))
        replay = self.replays.get(shape)
        padded = replay and step.longest_first().padded(
            _list_lengths(self._model, shape, self._max_logit_rows)
        )
        if not (replay and padded):
            return None
        self._load(padded)
        replay()
        assert self._logits is not None
        return self._logits[: len(step.logit_rows)]

    def _capture_all(self, lora_rank: int) -> None:
        # The largest first, so that the others fit in the memory that it leaves in the pool.
        for rows in reversed(self._row_counts):
            for prefill in (True, False):
                shape = GraphShape(rows, prefill, lora_rank)
                if shape not in self.replays and (rows > 1 if prefill else rows <= self._max_logit_rows):
                    with made_current(self._device):
                        self.replays[shape] = self._capture(shape)

    def _capture(self, shape: GraphShape) -> Callable[[], None]:
        step = padding_step(self._model, shape, self._max_logit_rows)
        self._load(step)
        steps = {self._device: step.view(self._inputs)}
        logits = self._model(steps, shape.lora_rank)
        if self._logits is None:
            self._logits = logits.new_empty(self._max_logit_rows, logits.shape[1])
        out = self._logits[: len(logits)]
        return capture(lambda: out.copy_(self._model(steps, shape.lora_rank)), self._pool)

    def _load(self, step: Step) -> None:
        flat = step.flatten()
        self._inputs[: len(flat)].copy_(flat, non_blocking=True)


def _rank_class(rank: int) -> int:
    return max(_LOWEST_RANK, 1 << (rank - 1).bit_length()) if rank else 0
