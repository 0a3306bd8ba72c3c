"""How attention is cut into programs, within a GPU's shared memory and registers."""

import functools
from typing import NamedTuple

from ..interface import AttentionLayer
from .launching import DeviceLimits, device_limits

TILE_TOKENS = 64
# tl.dot's smallest side.
MIN_SIDE = 16
# More sums than this in one warp spill out of its registers.
_SUMS_PER_WARP = 32 * 128


class AttentionTiling(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int


class Shape(NamedTuple):
    """All that a tiling depends on. The sizes are padded."""

    group: int
    head_dim: int
    value_dim: int
    item_bytes: int
    has_bias: bool
    limits: DeviceLimits


def padded(size: int, least: int = MIN_SIDE) -> int:
    return max(least, 1 << (size - 1).bit_length())


def shape_of(layer: AttentionLayer) -> Shape:
    sizes = padded(layer.heads // layer.kv_heads, 1), padded(layer.head_dim), padded(layer.value_dim)
    return Shape(*sizes, layer.dtype.itemsize, layer.relative_bias is not None, device_limits(layer.device))


def _shared_memory(tiling: AttentionTiling, shape: Shape) -> int:
    """What Triton lays out for `attend`: the queries, and keys, values and biases for each stage."""
    lines, keys, _, stages = tiling
    queries = lines * shape.head_dim * shape.item_bytes
    stage = keys * ((shape.head_dim + shape.value_dim) * shape.item_bytes + 4 * lines * shape.has_bias)
    # Hopper's tensor cores read straight from shared memory, so the stage in use needs a buffer as well.
    if shape.limits.capability[0] in (9, 10) and lines >= 64 and shape.item_bytes == 2:
        return queries + stages * stage + 4 * lines
    weights = lines * keys * shape.item_bytes
    return queries + (stages - 1) * stage + weights + 4 * lines


def _fitted(tiling: AttentionTiling, shape: Shape) -> AttentionTiling:
    """Fewer keys at a time cost less than fewer lines, which make each key be loaded more often."""
    lines = min(tiling.lines, _SUMS_PER_WARP * tiling.warps // shape.value_dim)
    tiling = tiling._replace(lines=max(MIN_SIDE, lines))
    while _shared_memory(tiling, shape) > shape.limits.shared_memory:
        if tiling.keys > max(MIN_SIDE, tiling.lines // 4):
            tiling = tiling._replace(keys=tiling.keys // 2)
        elif tiling.lines > MIN_SIDE:
            tiling = tiling._replace(lines=tiling.lines // 2)
        else:
            break
    return tiling


def _usual_keys(shape: Shape) -> int:
    """Few enough that several programs share a multiprocessor."""
    return max(MIN_SIDE, min(64, 16384 // (shape.head_dim * shape.item_bytes)))


@functools.cache
def decode_tiling(shape: Shape, split_kv: bool) -> AttentionTiling:
    # Few programs cannot hide the wait for memory, so each asks for more at a time.
    return _fitted(
        AttentionTiling(min(64, shape.group), _usual_keys(shape) * (2 if split_kv else 1), 4, 2), shape
    )


@functools.cache
def prefill_tilings(shape: Shape) -> tuple[AttentionTiling, ...]:
    """The trusted tiling, and then those that are used only where a timing shows them to be faster.

    With a third stage, the next keys arrive while these are multiplied. Float32 is bound by arithmetic.
    """
    tilings = [AttentionTiling(64, _usual_keys(shape), 4, 2)]
    if shape.item_bytes == 2:
        tilings.append(AttentionTiling(64, 64, 4, 3))
        if shape.group * TILE_TOKENS >= 128:
            tilings.append(AttentionTiling(128, 128, 8, 3))
    return tuple(dict.fromkeys(_fitted(each, shape) for each in tilings))
