"""Matrix products on weights that are packed in panels."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange

from .scalars import ONE, claim, floats, larger, shorts, to_bfloat16
from .target import PANEL, TILE_ROWS, kernel, routine
from .tile import CACHE_LINE, STEP_BYTES, tile

# A thread takes about this many bytes of weights at a time, so they stay in its second-level cache.
_SHARE_BYTES = 128 * 1024
# A single tile reads each weight once, so it takes long runs and prefetches this far ahead in them.
_STREAMING_BYTES = 1280
_INT16_MAX = np.float32(32767)
_TINY = np.float32(1e-30)


@functools.cache
def gemm_kernel(layout: int) -> Callable[..., None]:
    """Each panel starts with PANEL float32 biases, and its weights follow."""
    step_bytes = STEP_BYTES[layout]

    @kernel
    def product(
        x: int,
        x_stride: int,
        rows: int,
        weights: int,
        panel_bytes: int,
        panels: int,
        steps: int,
        groups: int,
        out: int,
        threads: int,
    ) -> None:
        out_stride = 4 * PANEL * panels
        tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
        share = max(1, min(panels if tiles == 1 else _SHARE_BYTES // panel_bytes, panels // (8 * threads)))
        counter = np.zeros(1, np.int64)
        for _ in prange(threads):
            first = claim(counter) * share
            while first < panels:
                # Knowing its next share, a thread prefetches it evenly while it works on this one.
                following = claim(counter) * share
                ahead = weights + (following if following < panels else first) * panel_bytes
                for index in range(tiles):
                    row = index * rows // tiles
                    count = (index + 1) * rows // tiles - row
                    for panel in range(first, min(first + share, panels)):
                        bias = weights + panel * panel_bytes
                        ahead = bias + _STREAMING_BYTES if tiles == 1 else ahead
                        tile(
                            layout,
                            count,
                            (x + row * x_stride, x_stride),
                            (bias + 4 * PANEL, step_bytes, steps, groups),
                            (bias, 0),
                            (out + row * out_stride + 4 * PANEL * panel, out_stride),
                            (ahead, (CACHE_LINE + tiles - 1) // tiles),
                        )
                        ahead += panel_bytes // tiles
                first = following

    return product


@routine
def _round_row(source: Any, target: Any, width: int) -> None:
    for k in range(width):
        target[k] = to_bfloat16(source[k])


@kernel
def round_inputs(x: int, rows: int, width: int, out: int) -> None:
    """Write float32 rows as bfloat16."""
    for row in prange(rows):
        _round_row(floats(x + 4 * width * np.int64(row)), shorts(out + 2 * width * np.int64(row)), width)


@routine
def _quantize_row(x: int, group: int, groups: int, out: int) -> None:
    scales = floats(out + 2 * group * groups)
    for index in range(groups):
        source, target = floats(x + 4 * group * index), shorts(out + 2 * group * index)
        peak, total = _TINY, np.float32(0)
        for k in range(group):
            peak = larger(peak, abs(source[k]))
            total += source[k]
        factor = _INT16_MAX / peak
        for k in range(group):
            target[k] = np.int16(np.int32(np.rint(source[k] * factor)))
        # Integers cannot hold NaN, so the scale carries it on.
        scales[index] = ONE / factor if total == total else total


@kernel
def quantize_inputs(x: int, rows: int, group: int, groups: int, out: int, out_stride: int) -> None:
    """Write float32 rows as int16, each followed by its groups' scales."""
    if rows == 1:
        _quantize_row(x, group, groups, out)
    else:
        for index in prange(rows):
            row = np.int64(index)
            _quantize_row(x + 4 * group * groups * row, group, groups, out + row * out_stride)
