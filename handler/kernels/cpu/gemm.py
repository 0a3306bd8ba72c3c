"""GEMM on weights that are repacked in panels. A grouped GEMM gives each run of rows a matrix of its own."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange

from .scalars import ONE, claim, floats, keep_alive, larger, longs, shorts, to_bfloat16
from .target import PANEL, TILE_ROWS, kernel, routine
from .tile import BFLOAT16_PAIRS, CACHE_LINE, INT4, INT8, STEP_BYTES, STEP_DEPTH, tile

# A thread takes about this many bytes of weights at a time, so they stay in its second-level cache.
_SHARE_BYTES = 128 * 1024
# A single tile reads each weight once, so it takes long runs and prefetches this far ahead in them.
_STREAMING_BYTES = 1280
# Fewer inputs than this are staged sooner than other threads are woken.
_PARALLEL_INPUTS = 16384
# Addresses this far apart share a set of the first-level cache, which holds at least so many lines.
_CACHE_WAY_BYTES, _CACHE_WAYS = 4096, 8
_INT16_MAX = np.float32(32767)
_TINY = np.float32(1e-30)


@functools.cache
def gemm_kernel(layout: int) -> Callable[..., None]:
    """Each panel starts with PANEL float32 biases, and its weights follow. A matrix has `panels` of them.

    `x` is float32. `segments` is int64 [count, (matrix, first row, rows)], or 0 for all rows and one matrix.
    """
    step_bytes, step_depth = STEP_BYTES[layout], STEP_DEPTH[layout]
    is_integer = layout in (INT8, INT4)
    narrows = is_integer or layout == BFLOAT16_PAIRS

    @kernel
    def gemm(
        x: int,
        rows: int,
        out: int,
        segments: int,
        count: int,
        threads: int,
        weights: int,
        panels: int,
        panel_bytes: int,
        width: int,
        group: int,
        groups: int,
    ) -> None:
        stride = 2 * group * groups + 4 * groups * is_integer if narrows else 4 * width
        # A tile's rows would all fall in one set of the first-level cache, and evict each other.
        aliased = stride % _CACHE_WAY_BYTES == 0 and min(rows // max(count, 1), TILE_ROWS) >= _CACHE_WAYS
        stride += CACHE_LINE * aliased
        staged = narrows or aliased
        # The first word counts the work that threads have claimed, and staged inputs follow it.
        scratch = np.empty(8 + staged * (rows * stride + 7) // 8, np.int64)
        scratch[0] = 0
        inputs = np.int64(scratch.ctypes.data) + 64 if staged else x
        if staged:
            if rows * width < _PARALLEL_INPUTS:
                for each in range(rows):
                    _stage_row(layout, x + 4 * width * each, inputs + stride * each, width, group, groups)
            else:
                for unsigned in prange(rows):
                    at = np.int64(unsigned)
                    _stage_row(layout, x + 4 * width * at, inputs + stride * at, width, group, groups)
        out_stride, steps = 4 * PANEL * panels, group // step_depth
        longest = panels if rows - count < TILE_ROWS else _SHARE_BYTES // panel_bytes
        share = max(1, min(longest, panels, count * panels // (8 * threads)))
        shares = (panels + share - 1) // share
        for _ in prange(threads):
            work = claim(scratch)
            while work < count * shares:
                # Knowing its next share, a thread prefetches it evenly while it works on this one.
                following = claim(scratch)
                coming = following if following < count * shares else work
                next_matrix = _segment(segments, coming // shares, rows)[0]
                ahead = weights + (next_matrix * panels + coming % shares * share) * panel_bytes
                matrix, first_row, own_rows = _segment(segments, work // shares, rows)
                first, tiles = work % shares * share, (own_rows + TILE_ROWS - 1) // TILE_ROWS
                for index in range(tiles):
                    row = first_row + index * own_rows // tiles
                    for panel in range(first, min(first + share, panels)):
                        bias = weights + (matrix * panels + panel) * panel_bytes
                        ahead = bias + _STREAMING_BYTES if tiles == 1 else ahead
                        tile(
                            layout,
                            first_row + (index + 1) * own_rows // tiles - row,
                            (inputs + row * stride, stride),
                            (bias + 4 * PANEL, step_bytes, steps, groups),
                            (bias, 0),
                            (out + row * out_stride + 4 * PANEL * panel, out_stride),
                            (ahead, (CACHE_LINE + tiles - 1) // tiles),
                        )
                        ahead += panel_bytes // tiles
                work = following
        keep_alive(scratch)

    return gemm


@routine
def _segment(segments: int, index: int, rows: int) -> tuple[int, int, int]:
    if not segments:
        return 0, 0, rows
    entry = longs(segments + 24 * index)
    return entry[0], entry[1], entry[2]


@routine
def _stage_row(layout: int, x: int, out: int, width: int, group: int, groups: int) -> None:
    """Write a float32 row as it is, as bfloat16, or as int16 followed by its groups' scales."""
    if layout == BFLOAT16_PAIRS:
        _round(floats(x), shorts(out), width)
        return
    if layout != INT8 and layout != INT4:
        _copy(floats(x), floats(out), width)
        return
    scales = floats(out + 2 * group * groups)
    for index in range(groups):
        first = group * index
        scales[index] = _quantize(floats(x + 4 * first), shorts(out + 2 * first), min(group, width - first))
    # The padding of the inputs stays unwritten: its weights are the integer zero.


@routine
def _copy(source: Any, target: Any, width: int) -> None:
    for k in range(width):
        target[k] = source[k]


@routine
def _round(source: Any, target: Any, width: int) -> None:
    for k in range(width):
        target[k] = to_bfloat16(source[k])


@routine
def _quantize(source: Any, target: Any, width: int) -> Any:
    peak, total = _TINY, np.float32(0)
    for k in range(width):
        peak = larger(peak, abs(source[k]))
        total += source[k]
    factor = _INT16_MAX / peak
    for k in range(width):
        target[k] = np.int16(np.int32(np.rint(source[k] * factor)))
    # Integers cannot hold NaN, so the scale carries it on.
    return ONE / factor if total == total else total
