"""RoPE, and storing into the KV cache. Keys and values are [block, kv head, BLOCK, their size]."""

import triton
import triton.language as tl

from ..interface import BLOCK as _BLOCK
from .launching import wait_for_inputs

BLOCK = tl.constexpr(_BLOCK)


@triton.jit
def _norm_and_rope(
    heads: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    norm: tl.tensor,
    cos_sin: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + dim, inside, 0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= factor * tl.load(norm + dim, dim < DIM, 0)
    if PAIRS:
        if INTERLEAVED:
            pair, other = dim // 2, dim ^ 1
        else:
            pair, other = dim % PAIRS, tl.where(dim < PAIRS, dim + PAIRS, dim - PAIRS)
        rotary = dim < 2 * PAIRS
        partner = tl.load(heads + other, inside & rotary, 0).to(tl.float32)
        if norm is not None:
            partner *= factor * tl.load(norm + other, rotary, 0)
        cos, sin = tl.load(cos_sin + pair, rotary, 1), tl.load(cos_sin + PAIRS + pair, rotary, 0)
        x = x * cos + partner * tl.where(dim < other, -sin, sin)
    return x


@triton.jit(do_not_specialize_on_alignment=["positions", "table_offsets", "table"])
def rope_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    table_offsets: tl.tensor,
    table: tl.tensor,
    cos_sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each row and kv head. A row is WIDTH wide, and may lack queries or keys and values."""
    wait_for_inputs(PDL)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim, value_dim = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_VALUE_DIM)[None, :]
    source, table_offset = qkv + row * WIDTH, tl.load(table_offsets + row)
    if PAIRS:
        cos_sin += row * 2 * PAIRS
    if GROUP:
        member = tl.arange(0, PADDED_GROUP)[:, None]
        head, inside = kv_head * GROUP + member, (dim < DIM) & (member < GROUP)
        query = _norm_and_rope(
            source + head * DIM, inside, dim, query_norm, cos_sin, eps, DIM, PAIRS, INTERLEAVED
        )
        head += row * GROUP * KV_HEADS
        tl.store(queries + head * DIM + dim, query, inside)
        # No tile covers a padding row, so its output is made here.
        padding = (value_dim < tl.where(table_offset < 0, VALUE_DIM, 0)) & (member < GROUP)
        tl.store(out + head * VALUE_DIM + value_dim, 0, padding)
    if WIDTH > GROUP * KV_HEADS * DIM:
        source += GROUP * KV_HEADS * DIM
        key = _norm_and_rope(
            source + kv_head * DIM, dim < DIM, dim, key_norm, cos_sin, eps, DIM, PAIRS, INTERLEAVED
        )
        value = tl.load(source + KV_HEADS * DIM + kv_head * VALUE_DIM + value_dim, value_dim < VALUE_DIM)
        position, real = tl.load(positions + row), table_offset >= 0
        block = tl.load(table + table_offset + position // BLOCK, real, 0).to(tl.int64)
        place = (block * KV_HEADS + kv_head) * BLOCK + position % BLOCK
        tl.store(keys + place * DIM + dim, key, dim < tl.where(real, DIM, 0))
        tl.store(values + place * VALUE_DIM + value_dim, value, value_dim < tl.where(real, VALUE_DIM, 0))
