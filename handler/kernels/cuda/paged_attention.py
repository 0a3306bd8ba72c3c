"""Launches the kernels of paged attention. No tensor's value is read here, so a step can be captured."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
import triton
from torch import Tensor

from ...devices import made_current
from ..autotune import can_time, fastest
from ..interface import BLOCK, AttentionBatch, AttentionLayer, Rope
from .attention import attend
from .attention_tiling import TILE_TOKENS, AttentionTiling, decode_tiling, padded, prefill_tilings, shape_of
from .kv_cache import rope_and_store
from .launching import device_limits, pdl_options

_MAX_SPLITS = 16
# A window or chunk that no context fills.
_ENDLESS = 2**30
_NO_ROPE = Rope(None)
# Tilings are timed on the second half of a prompt of this length.
_SAMPLE_TOKENS = 4096
# Decode is timed on a full batch of contexts this long.
_SAMPLE_CONTEXT = 512

_timed_tilings: dict[Hashable, AttentionTiling] = {}
_splits_first_rows: dict[Hashable, bool] = {}


def allocate(layer: AttentionLayer, blocks: int) -> None:
    """This is start-up, so it is also when the layer's ways to prefill and decode are chosen."""
    key = _timing_key(layer)
    if key not in _timed_tilings and len(prefill_tilings(shape_of(layer))) > 1 and can_time(layer.device):
        with made_current(layer.device):
            _timed_tilings[key] = fastest(key, layer.device, sample_prefills(layer, _SAMPLE_TOKENS))
    if key not in _splits_first_rows and can_time(layer.device):
        with made_current(layer.device):
            _splits_first_rows[key] = _splitting_pays(key, layer)
    _allocate(layer, blocks)


def _splitting_pays(key: Hashable, layer: AttentionLayer) -> bool:
    """It must win beside one long context, and not lose in an even batch, where it only costs registers."""
    if not fastest((key, "one long"), layer.device, sample_decodes(layer, _SAMPLE_TOKENS)):
        return False
    even = sample_decodes(layer, _SAMPLE_CONTEXT)
    return fastest((key, "even"), layer.device, dict(reversed(even.items())))


def _timing_key(layer: AttentionLayer) -> Hashable:
    sizes = (layer.heads, layer.kv_heads, layer.window, layer.chunk)
    return ("attention", layer.device, layer.dtype, shape_of(layer), *sizes, layer.softcap)


def sample_prefills(like: AttentionLayer, tokens: int) -> dict[AttentionTiling, Callable[[], Tensor]]:
    """For each tiling, a prefill of the second half of `tokens`, on a cache of its own."""
    rows = tokens // 2
    layer, queries, numbers = _sample(like, tokens, rows)
    first_rows = numbers[:rows:TILE_TOKENS]
    tiles = torch.stack([first_rows, torch.full_like(first_rows, TILE_TOKENS)], 1)
    batch = AttentionBatch(numbers[rows:-1], numbers[rows + 1 :], torch.zeros_like(numbers), tiles, 0)

    def prefill(tiling: AttentionTiling) -> Tensor:
        out = queries.new_zeros(rows, layer.heads * layer.value_dim)
        _attend(queries, out, layer, batch, tiles, TILE_TOKENS, tiling)
        return out

    return {tiling: functools.partial(prefill, tiling) for tiling in prefill_tilings(shape_of(layer))}


def sample_decodes(like: AttentionLayer, first_length: int) -> dict[bool, Callable[[], Tensor]]:
    """A full batch, without and with split-KV for its first rows."""
    rows = 1 + 2 * _enough_programs(like.device) // like.kv_heads
    layer, queries, numbers = _sample(like, first_length + rows * _SAMPLE_CONTEXT, rows)
    first_rows = numbers[:rows]
    lengths = torch.where(first_rows == 0, first_length, _SAMPLE_CONTEXT).int()
    offsets = (lengths.cumsum(0) - lengths).int() // BLOCK
    tiles = torch.stack([first_rows, torch.ones_like(first_rows)], 1)
    batch = AttentionBatch(lengths - 1, lengths, offsets, tiles, rows)

    def decode(splits_first_rows: bool) -> Tensor:
        out = queries.new_zeros(rows, layer.heads * layer.value_dim)
        _decode(queries, out, layer, batch, tiles, splits_first_rows)
        return out

    return {each: functools.partial(decode, each) for each in (False, True)}


def _sample(like: AttentionLayer, tokens: int, rows: int) -> tuple[AttentionLayer, Tensor, Tensor]:
    """A layer with a random cache of its own, random queries, and its block table: 0 to `tokens`."""
    layer, device = replace(like), like.device
    _allocate(layer, tokens // BLOCK)
    queries = layer.keys.new_empty(rows, layer.heads * layer.head_dim)
    generator = torch.Generator(device) if device.type == "cuda" else None
    for each in (queries, layer.keys, layer.values):
        each.normal_(generator=generator)
    layer.block_table = torch.arange(tokens + 1, dtype=torch.int32, device=device)
    return layer, queries, layer.block_table


def _allocate(layer: AttentionLayer, blocks: int) -> None:
    layer.keys, layer.values = (
        torch.empty(blocks, layer.kv_heads, BLOCK, size, dtype=layer.dtype, device=layer.device)
        for size in (layer.head_dim, layer.value_dim)
    )


def attention(qkv: Tensor, layer: AttentionLayer, batch: AttentionBatch, rope: Rope | None) -> Tensor:
    queries = qkv.new_empty(len(qkv), layer.heads * layer.head_dim, dtype=layer.dtype)
    out = queries.new_empty(len(qkv), layer.heads * layer.value_dim)
    singles, others = batch.tiles[: batch.single_tiles], batch.tiles[batch.single_tiles :]
    with made_current(layer.device):
        _rope_and_store(qkv, queries, out, layer, batch, rope or _NO_ROPE)
        if len(singles):
            _decode(queries, out, layer, batch, singles, _splits_first_rows.get(_timing_key(layer), False))
        if len(others):
            tiling = _timed_tilings.get(_timing_key(layer)) or prefill_tilings(shape_of(layer))[0]
            _attend(queries, out, layer, batch, others, TILE_TOKENS, tiling)
    return out


def store_kv(kv: Tensor, layer: AttentionLayer, batch: AttentionBatch) -> None:
    with made_current(layer.device):
        _rope_and_store(kv, None, None, layer, batch, _NO_ROPE)


def _sizes(layer: AttentionLayer) -> dict[str, Any]:
    return {
        "KV_HEADS": layer.kv_heads,
        "DIM": layer.head_dim,
        "PADDED_DIM": padded(layer.head_dim),
        "VALUE_DIM": layer.value_dim,
        "PADDED_VALUE_DIM": padded(layer.value_dim),
    }


def _rope_and_store(
    qkv: Tensor,
    queries: Tensor | None,
    out: Tensor | None,
    layer: AttentionLayer,
    batch: AttentionBatch,
    rope: Rope,
) -> None:
    group = 0 if queries is None else layer.heads // layer.kv_heads
    rope_and_store[len(qkv), layer.kv_heads](
        *(qkv, queries, out, layer.keys, layer.values),
        *(batch.positions, batch.table_offsets, layer.block_table),
        *(rope.cos_sin, rope.query_norm, rope.key_norm, float(rope.eps)),
        PAIRS=0 if rope.cos_sin is None else rope.cos_sin.shape[2],
        INTERLEAVED=rope.interleaved,
        WIDTH=qkv.shape[1],
        GROUP=group,
        PADDED_GROUP=padded(group, 1),
        num_warps=2,
        **_sizes(layer),
        **pdl_options(layer.device),
    )


def _enough_programs(device: torch.device) -> int:
    return 2 * device_limits(device).multiprocessors


@functools.cache
def _arrivals(device: torch.device, count: int) -> Tensor:
    """Counters for split-KV. The kernel leaves them at zero."""
    return torch.zeros(count, dtype=torch.int32, device=device)


def _pieces(layer: AttentionLayer, tokens: int, tiling: AttentionTiling) -> int:
    """The programs that share one tile."""
    return layer.kv_heads * int(triton.cdiv(tokens * layer.heads // layer.kv_heads, tiling.lines))


def _decode(
    queries: Tensor,
    out: Tensor,
    layer: AttentionLayer,
    batch: AttentionBatch,
    tiles: Tensor,
    splits_first_rows: bool,
) -> None:
    tiling = decode_tiling(shape_of(layer), split_kv=True)
    room = _enough_programs(layer.device) // _pieces(layer, 1, tiling)
    split_tiles, splits = len(tiles), min(_MAX_SPLITS, room // len(tiles))
    if splits < 2:
        # The batch fills the GPU, but one long context would keep it waiting. Graphs put the longest first.
        tiling, splits = decode_tiling(shape_of(layer), split_kv=False), _MAX_SPLITS
        split_tiles = min(len(tiles), -(-room // splits)) if splits_first_rows else 0
    _attend(queries, out, layer, batch, tiles, 1, tiling, split_tiles, splits)


def _attend(
    queries: Tensor,
    out: Tensor,
    layer: AttentionLayer,
    batch: AttentionBatch,
    tiles: Tensor,
    tokens: int,
    tiling: AttentionTiling,
    split_tiles: int = 0,
    splits: int = 1,
) -> None:
    """Each of `tiles` has at most `tokens` rows."""
    pieces, partial, arrivals = _pieces(layer, tokens, tiling), None, None
    grid = (pieces, len(tiles) + split_tiles * (splits - 1))
    if split_tiles:
        shape = (split_tiles, pieces, splits, tiling.lines, padded(layer.value_dim) + 4)
        partial = out.new_empty(shape, dtype=torch.float32)
        arrivals = _arrivals(layer.device, _enough_programs(layer.device))
    attend[grid](
        *(queries, layer.keys, layer.values, out),
        *(batch.positions, batch.kv_lengths, batch.table_offsets, layer.block_table, tiles),
        *(layer.sinks, layer.relative_bias, partial, arrivals, split_tiles, splits),
        *(float(layer.scale), layer.window or _ENDLESS, layer.chunk or _ENDLESS),
        SOFTCAP=float(layer.softcap),
        DISTANCES=0 if layer.relative_bias is None else layer.relative_bias.shape[1],
        GROUP=layer.heads // layer.kv_heads,
        LINES=tiling.lines,
        KEYS=tiling.keys,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        **_sizes(layer),
        **pdl_options(layer.device),
    )
