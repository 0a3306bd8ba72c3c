"""LoRA for rows of many adapters in one call. Both matrices lie transposed, so tiles read them in place."""

from typing import Any

import numpy as np
from numba import prange

from ..interface import LORA_ENTRY
from .scalars import claim, floats, ints, keep_alive, longs
from .target import PANEL, TILE_ROWS, kernel, routine
from .tile import CACHE_LINE, FLOAT32, tile


@routine
def _add_part(x: Any, out: Any, rows: int, entry: Any, zeros: int, middle: Any) -> None:
    a, b, rank, first, outputs = entry[0], entry[1], entry[2], entry[3], entry[4]
    # A rank that does not fill its last panel reads on into the next weights, for sums that go unused.
    for column in range(0, rank, PANEL):
        target = (middle[0] + 4 * column, middle[1])
        ahead = (b + 4 * column * outputs, CACHE_LINE if 2 * outputs > x[1] // 4 else 0)
        tile(FLOAT32, rows, x, (a + 4 * column, 4 * rank, x[1] // 4, 1), (zeros, 0), target, ahead)
    whole = outputs - outputs % PANEL
    for column in range(0, whole, PANEL):
        target = (out[0] + 4 * (first + column), out[1])
        ahead = (b + 4 * (column + 4 * PANEL), 4 * outputs)
        tile(FLOAT32, rows, middle, (b + 4 * column, 4 * outputs, rank, 1), target, target, ahead)
    for row in range(rows):
        inner, totals = floats(middle[0] + row * middle[1]), floats(out[0] + row * out[1] + 4 * first)
        for column in range(whole, outputs):
            for k in range(rank):
                totals[column] += inner[k] * floats(b)[k * outputs + column]


@routine
def _scale_and_shift(out: Any, rows: int, entry: Any) -> None:
    first, outputs, scale, shift = entry[3], entry[4], entry[5], entry[6]
    for row in range(rows):
        totals = floats(out[0] + row * out[1] + 4 * first)
        for column in range(outputs if scale else 0):
            totals[column] *= floats(scale)[column]
        for column in range(outputs if shift else 0):
            totals[column] += floats(shift)[column]


@routine
def _add_runs(counter: Any, x: Any, out: Any, table: Any, runs: Any, max_rank: int) -> None:
    entries, parts = table
    memory = np.zeros(PANEL + TILE_ROWS * (max_rank + PANEL), np.float32)
    zeros = np.int64(memory.ctypes.data)
    middle = (zeros + 4 * PANEL, 4 * (max_rank + PANEL))
    item = claim(counter)
    while item < runs[1] * parts:
        run = ints(runs[0] + 12 * (item // parts))
        entry = longs(entries + 8 * LORA_ENTRY * (run[0] * parts + item % parts))
        stop = run[1] + run[2]
        for row in range(run[1], stop, TILE_ROWS):
            rows, target = min(TILE_ROWS, stop - row), (out[0] + row * out[1], out[1])
            if entry[2]:
                _add_part((x[0] + row * x[1], x[1]), target, rows, entry, zeros, middle)
            _scale_and_shift(target, rows, entry)
        item = claim(counter)
    keep_alive(memory)


@kernel
def add_lora(x: Any, out: Any, table: Any, runs: Any, max_rank: int, threads: int) -> None:
    """`x` and `out` are (address, row bytes), `table` is (address, parts), `runs` is (address, count)."""
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _add_runs(counter, x, out, table, runs, max_rank)
