"""Laying a step's chunks end to end, as the arrays that the kernels read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import torch
from torch import Tensor

from ..kernels.interface import ADAPTER_RUN, BLOCK, AttentionBackend, PackedBatch
from .sequence import Chunk

if TYPE_CHECKING:
    from ..adapters.bank import Adapter


@dataclass
class HostBatch:
    """PackedBatch's fields, as flat lists."""

    tokens: list[int]
    positions: list[int]
    slots: list[int]
    block_table: list[int]
    tiles: list[int]
    logit_rows: list[int]
    adapter_runs: list[int]
    logit_adapter_runs: list[int]
    table_width: int
    single_tiles: int

    @classmethod
    def of(cls, chunks: list[Chunk], backend: AttentionBackend, adapter_slots: Mapping[int, int]) -> Self:
        """`adapter_slots` gives, by uid, where the grouped kernels find each adapter."""
        batch = cls([], [], [], [], [], [], [], [], max(len(chunk.sequence.blocks) for chunk in chunks), 0)
        long_tiles: list[int] = []
        for index, chunk in enumerate(chunks):
            sequence, row, rows = chunk.sequence, len(batch.tokens), chunk.rows
            blocks, positions = sequence.blocks, range(sequence.computed, sequence.computed + rows)
            batch.tokens += sequence.tokens[sequence.computed : sequence.computed + chunk.count] + chunk.draft
            batch.positions += positions
            batch.slots += [blocks[at // BLOCK] * BLOCK + at % BLOCK for at in positions]
            batch.block_table += blocks + [0] * (batch.table_width - len(blocks))
            batch.logit_rows += range(row + rows - chunk.logit_rows, row + rows)
            if rows <= backend.SHORT_RUN:
                batch.tiles += _pieces(index * batch.table_width, row, rows, 1)
            else:
                long_tiles += _pieces(index * batch.table_width, row, rows, backend.TILE_TOKENS)
        batch.single_tiles = len(batch.tiles) // 3
        batch.tiles += long_tiles
        # Models need not cope with an empty selection, so one row is computed and thrown away.
        batch.logit_rows = batch.logit_rows or [len(batch.tokens) - 1]
        if adapter_slots:
            batch.adapter_runs = _runs(token_route(chunks), adapter_slots)
            batch.logit_adapter_runs = _runs(logit_route(chunks), adapter_slots)
        return batch

    def _placed(self) -> Iterator[tuple[list[int], slice]]:
        """Each list, and its place in the flat array. The table is last, so its size moves nothing."""
        start = 0
        lists = (self.tokens, self.positions, self.slots, self.tiles, self.logit_rows)
        for each in (*lists, self.adapter_runs, self.logit_adapter_runs, self.block_table):
            yield each, slice(start, start + len(each))
            # On a 16-byte boundary: Triton compiles a kernel anew for each alignment.
            start += len(each) + -len(each) % 4

    def flatten(self) -> Tensor:
        placed = list(self._placed())
        flat = np.zeros(placed[-1][1].stop, np.int32)
        for each, place in placed:
            flat[place] = each
        return torch.from_numpy(flat)

    def view(self, flat: Tensor) -> PackedBatch:
        """The batch whose tensors lie in a copy of `flatten`'s."""
        tokens, positions, slots, tiles, logit_rows, runs, logit_runs, table = (
            flat[place] for _, place in self._placed()
        )
        return PackedBatch(
            tokens,
            positions,
            slots,
            table.view(-1, self.table_width),
            tiles.view(-1, 3),
            self.single_tiles,
            None if len(self.logit_rows) == len(self.tokens) else logit_rows,
            runs.view(-1, 3) if self.adapter_runs else None,
            logit_runs.view(-1, 3) if self.logit_adapter_runs else None,
        )

    def to(self, device: torch.device) -> PackedBatch:
        return self.view(self.flatten().to(device, non_blocking=True))


Route = list[tuple["Adapter | None", int]]


def token_route(chunks: list[Chunk]) -> Route:
    return [(chunk.sequence.adapter, chunk.rows) for chunk in chunks]


def logit_route(chunks: list[Chunk]) -> Route:
    route = [(chunk.sequence.adapter, chunk.logit_rows) for chunk in chunks if chunk.logit_rows]
    return route or [(chunks[-1].sequence.adapter, 1)]


def _pieces(owner: int, row: int, rows: int, size: int) -> list[int]:
    return [
        n for first in range(row, row + rows, size) for n in (owner, first, min(size, row + rows - first))
    ]


def _runs(route: Route, adapter_slots: Mapping[int, int]) -> list[int]:
    runs: list[int] = []
    first = row = 0
    for index, (adapter, rows) in enumerate(route):
        row += rows
        if index + 1 == len(route) or route[index + 1][0] is not adapter:
            if adapter is not None:
                runs += _pieces(adapter_slots[adapter.uid], first, row - first, ADAPTER_RUN)
            first = row
    return runs
