"""A step as plain lists: its chunks end to end, in the form that the kernels read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import ADAPTER_RUN, AttentionBatch, KernelBackend
from ..kernels.recurrent import StateBatch
from ..models.parts.context import Route, StepTensors
from .cache_manager import CacheManager
from .sequence import Chunk

# What fills each list of a step that is padded to a fixed shape, where that is not 0.
_PADDING = {"table_offsets": -1, "save_slots": -1}


@dataclass
class Step:
    """`StepTensors` and the batches in it describe each list."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    kv_lengths: list[int] = field(default_factory=list)
    # Empty unless the step has an image whose tokens attend both ways.
    image_kv_lengths: list[int] = field(default_factory=list)
    table_offsets: list[int] = field(default_factory=list)
    source_lengths: list[int] = field(default_factory=list)
    rope_lengths: list[int] = field(default_factory=list)
    # [row, axis]
    position_ids: list[int] = field(default_factory=list)
    decode_tiles: list[int] = field(default_factory=list)
    prefill_tiles: list[int] = field(default_factory=list)
    state_runs: list[int] = field(default_factory=list)
    save_slots: list[int] = field(default_factory=list)
    logit_rows: list[int] = field(default_factory=list)
    adapter_runs: list[int] = field(default_factory=list)
    logit_adapter_runs: list[int] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        chunks: list[Chunk],
        cache: CacheManager,
        kernels: KernelBackend,
        adapter_slots: Mapping[int, int],
        axes: int,
    ) -> Self:
        step = cls()
        image_ends: dict[int, int] = {}
        for chunk in chunks:
            sequence, row, rows = chunk.sequence, len(step.tokens), chunk.rows
            start = sequence.computed
            positions, lengths = range(start, start + rows), range(start + 1, start + rows + 1)
            step.tokens += sequence.tokens[start : start + chunk.count] + chunk.draft
            step.positions += positions
            step.kv_lengths += lengths
            if sequence.images:
                image_ends |= _image_ends(chunk, row)
            step.table_offsets += [cache.table_offsets[sequence]] * rows
            step.source_lengths += [len(sequence.source)] * rows
            step.rope_lengths += (
                [max(each, sequence.rope_length) for each in lengths] if sequence.rope_length else lengths
            )
            step.position_ids += positions if axes == 1 else _position_ids(chunk, axes)
            step.logit_rows += range(row + rows - chunk.logit_rows, row + rows)
            if rows == 1:
                step.decode_tiles += (row, 1)
            elif rows <= kernels.SHORT_RUN:
                step.decode_tiles += _pieces(row, rows, 1)
            else:
                step.prefill_tiles += _pieces(row, rows, kernels.TILE_TOKENS)
            if cache.states:
                read_slot, save_slots = cache.states.plan(sequence, rows)
                step.state_runs += (row, rows, read_slot)
                step.save_slots += save_slots
        if image_ends:
            step.image_kv_lengths = [image_ends.get(*each) for each in enumerate(step.kv_lengths)]
        # Models need not cope with an empty selection, so one row is computed and thrown away.
        step.logit_rows = step.logit_rows or [len(step.tokens) - 1]
        if adapter_slots:
            step.adapter_runs = _adapter_runs(token_route(chunks), adapter_slots)
            step.logit_adapter_runs = _adapter_runs(logit_route(chunks), adapter_slots)
        return step

    def longest_first(self) -> Self:
        """With the decode tiles in that order. A GPU starts the first ones first, and may split them."""
        rows = sorted(self.decode_tiles[::2], key=self.kv_lengths.__getitem__, reverse=True)
        return replace(self, decode_tiles=[each for row in rows for each in (row, 1)])

    def padded(self, lengths: Mapping[str, int]) -> Self | None:
        """With each list at its given length, or None if one is longer."""
        if any(len(getattr(self, name)) > length for name, length in lengths.items()):
            return None
        lists = {name: getattr(self, name) for name in lengths}
        padding = {
            name: [_PADDING.get(name, 0)] * (lengths[name] - len(each)) for name, each in lists.items()
        }
        return replace(self, **{name: each + padding[name] for name, each in lists.items()})

    def _places(self) -> Iterator[tuple[str, slice]]:
        start = 0
        for name in _NAMES:
            stop = start + len(getattr(self, name))
            yield name, slice(start, stop)
            # On a 16-byte boundary, as Triton compiles a kernel anew for each alignment. Tiles are one array.
            start = stop if name == "decode_tiles" else stop + -stop % 4

    def flatten(self) -> Tensor:
        """All lists in one array, so that one copy takes them to the device."""
        values: list[int] = []
        for name, place in self._places():
            values += [0] * (place.start - len(values))
            values += getattr(self, name)
        return torch.from_numpy(np.array(values, np.int32))

    def view(self, flat: Tensor) -> StepTensors:
        """The tensors that lie in a copy of what `flatten` gave."""
        at = dict(self._places())
        tiles = flat[at["decode_tiles"].start : at["prefill_tiles"].stop].view(-1, 2)
        attention = AttentionBatch(
            positions=flat[at["positions"]],
            kv_lengths=flat[at["kv_lengths"]],
            table_offsets=flat[at["table_offsets"]],
            tiles=tiles,
            single_tiles=len(self.decode_tiles) // 2,
        )
        return StepTensors(
            tokens=flat[at["tokens"]],
            position_ids=flat[at["position_ids"]].view(len(self.tokens), -1).T,
            rope_lengths=flat[at["rope_lengths"]],
            attention=attention,
            image_attention=(
                replace(attention, kv_lengths=flat[at["image_kv_lengths"]]) if self.image_kv_lengths else None
            ),
            cross_attention=replace(attention, kv_lengths=flat[at["source_lengths"]]),
            states=StateBatch(flat[at["state_runs"]].view(-1, 3), flat[at["save_slots"]]),
            logit_rows=None if len(self.logit_rows) == len(self.tokens) else flat[at["logit_rows"]],
            adapter_runs=flat[at["adapter_runs"]].view(-1, 3),
            logit_adapter_runs=flat[at["logit_adapter_runs"]].view(-1, 3),
        )


_NAMES = [each.name for each in fields(Step)]


def token_route(chunks: list[Chunk]) -> Route:
    return [(chunk.sequence.adapter, chunk.rows) for chunk in chunks]


def logit_route(chunks: list[Chunk]) -> Route:
    route = [(chunk.sequence.adapter, chunk.logit_rows) for chunk in chunks if chunk.logit_rows]
    return route or [(chunks[-1].sequence.adapter, 1)]


def _image_ends(chunk: Chunk, first_row: int) -> dict[int, int]:
    """For each row of the step in which the chunk has a token of a bidirectional image, that image's end."""
    start = chunk.sequence.computed
    return {
        first_row + position - start: span.stop
        for span in chunk.images
        if span.bidirectional
        for position in range(max(start, span.start), span.stop)
    }


def _position_ids(chunk: Chunk, axes: int) -> list[int]:
    sequence = chunk.sequence
    given = sequence.position_ids or [[]]
    return [
        given[axis][at] if at < len(given[0]) else at + sequence.position_shift
        for at in range(sequence.computed, sequence.computed + chunk.rows)
        for axis in range(axes)
    ]


def _pieces(row: int, rows: int, size: int, *before: int) -> list[int]:
    """(*before, first row, rows) for each piece of at most `size` rows."""
    stop = row + rows
    return [n for first in range(row, stop, size) for n in (*before, first, min(size, stop - first))]


def _adapter_runs(route: Route, adapter_slots: Mapping[int, int]) -> list[int]:
    runs: list[int] = []
    first = row = 0
    for index, (adapter, rows) in enumerate(route):
        row += rows
        if index + 1 == len(route) or route[index + 1][0] is not adapter:
            if adapter is not None and adapter.uid in adapter_slots:
                runs += _pieces(first, row - first, ADAPTER_RUN, adapter_slots[adapter.uid])
            first = row
    return runs
