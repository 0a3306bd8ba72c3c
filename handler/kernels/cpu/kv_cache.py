"""RoPE, and storing into the KV cache. Keys lie transposed, so that both GEMMs of attention are tiles.

keys    [block, kv head, head_dim, BLOCK]
values  [block, kv head, BLOCK, value_dim rounded up to PANEL]
"""

from typing import Any

from ..interface import BLOCK
from .rows import norm_row
from .scalars import floats, ints, shorts, to_bfloat16
from .target import PANEL, routine


@routine
def whole_panels(size: int) -> int:
    return size + -size % PANEL


@routine
def _norm_and_rope(head: int, head_dim: int, norm: int, row: int, rope: Any) -> None:
    cos_sin, pairs, interleaved, _, _, eps = rope
    first = floats(head)
    if norm:
        norm_row(first, floats(norm), first, head_dim, eps)
    cos, sin = floats(cos_sin + 8 * pairs * row), floats(cos_sin + 8 * pairs * row + 4 * pairs)
    if interleaved:
        for i in range(pairs):
            x, y = first[2 * i], first[2 * i + 1]
            first[2 * i], first[2 * i + 1] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]
    else:
        second = floats(head + 4 * pairs)
        for i in range(pairs):
            x, y = first[i], second[i]
            first[i], second[i] = x * cos[i] - y * sin[i], y * cos[i] + x * sin[i]


@routine
def _write(source: Any, target: int, stride: int, count: int, item_bytes: int) -> None:
    if item_bytes == 2:
        for index in range(count):
            shorts(target)[index * stride] = to_bfloat16(source[index])
    else:
        for index in range(count):
            floats(target)[index * stride] = source[index]


@routine
def rope_and_store(
    item_bytes: int, row: int, kv_head: int, step: Any, places: Any, shape: Any, cache: Any, rope: Any
) -> None:
    """Apply RoPE to one token's key and the queries that share it, and store its key and value."""
    qkv, row_bytes, out, _, _, _ = step
    positions, _, table_offsets = places
    heads, kv_heads, head_dim, value_dim = shape
    keys, values, table = cache
    _, _, _, query_norm, key_norm, _ = rope
    group, source, table_offset = heads // kv_heads, qkv + row * row_bytes, ints(table_offsets)[row]
    if table_offset < 0:
        padding = floats(out + 4 * value_dim * (row * heads + kv_head * group))
        for index in range(group * value_dim):
            padding[index] = 0
        return
    for head in range(kv_head * group, (kv_head + 1) * group):
        _norm_and_rope(source + 4 * head_dim * head, head_dim, query_norm, row, rope)
    only_queries = row_bytes == 4 * head_dim * heads
    if only_queries:
        return
    key = source + 4 * head_dim * (heads + kv_head)
    value = source + 4 * (head_dim * (heads + kv_heads) + value_dim * kv_head)
    _norm_and_rope(key, head_dim, key_norm, row, rope)
    index, offset = divmod(ints(positions)[row], BLOCK)
    page = ints(table)[table_offset + index] * kv_heads + kv_head
    _write(floats(key), keys + item_bytes * (page * head_dim * BLOCK + offset), BLOCK, head_dim, item_bytes)
    target = values + item_bytes * (page * BLOCK + offset) * whole_panels(value_dim)
    _write(floats(value), target, 1, value_dim, item_bytes)
