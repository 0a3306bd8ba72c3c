"""How attention is cut into programs, within a GPU's shared memory."""

from typing import NamedTuple

from ..interface import AttentionLayer
from .launching import device_limits

# tl.dot's smallest side.
MIN_SIDE = 16


class Tiling(NamedTuple):
    lines: int
    keys: int
    warps: int
    stages: int


def padded(size: int, least: int = MIN_SIDE) -> int:
    return max(least, 1 << (size - 1).bit_length())


def _shared_memory(tiling: Tiling, layer: AttentionLayer) -> int:
    """A bound on what `attend` takes: queries, weights, and keys and values for each stage in flight."""
    head_dim, value_dim = padded(layer.head_dim), padded(layer.value_dim)
    buffers = max(1, tiling.stages - 1)
    elements = tiling.lines * (head_dim + tiling.keys) + buffers * tiling.keys * (head_dim + value_dim)
    return elements * layer.dtype.itemsize


def _fits(tiling: Tiling, layer: AttentionLayer) -> bool:
    return _shared_memory(tiling, layer) <= device_limits(layer.device).shared_memory


def _shrunk(tiling: Tiling, layer: AttentionLayer) -> Tiling:
    while not _fits(tiling, layer) and max(tiling.lines, tiling.keys) > MIN_SIDE:
        if tiling.keys >= tiling.lines:
            tiling = tiling._replace(keys=tiling.keys // 2)
        else:
            tiling = tiling._replace(lines=tiling.lines // 2)
    return tiling


def _keys(layer: AttentionLayer) -> int:
    return max(MIN_SIDE, min(64, 16384 // (padded(layer.head_dim) * layer.dtype.itemsize)))


def decode_tiling(layer: AttentionLayer, split_kv: bool) -> Tiling:
    lines = min(64, padded(layer.heads // layer.kv_heads))
    # Few programs cannot hide the wait for memory, so each asks for more at a time.
    return _shrunk(Tiling(lines, _keys(layer) * (2 if split_kv else 1), 4, 2), layer)


def prefill_tilings(layer: AttentionLayer) -> list[Tiling]:
    return [_shrunk(Tiling(64, _keys(layer), 4, 2), layer)]
