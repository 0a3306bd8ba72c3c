"""Paged attention. Keys and values are [block, kv head, BLOCK, head_dim]."""

import triton
import triton.language as tl

from ..interface import BLOCK as _BLOCK
from .launching import wait_for_inputs

BLOCK = tl.constexpr(_BLOCK)
# A context is shared out among programs only in parts of at least this many tokens.
SHORTEST_SPLIT = tl.constexpr(256)
# Not infinity, so that a row with nothing to see so far stays finite.
HIDDEN = tl.constexpr(-1e30)


@triton.jit
def _rotated(
    heads: tl.tensor,
    inside: tl.tensor,
    dim: tl.tensor,
    norm: tl.tensor,
    angles: tl.tensor,
    eps: float,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    x = tl.load(heads + dim, inside, 0).to(tl.float32)
    if PAIRS:
        turns = dim < 2 * PAIRS
        other = tl.where(dim < PAIRS, dim + PAIRS, dim - PAIRS)
        partner = tl.load(heads + other, inside & turns, 0).to(tl.float32)
        if norm is not None:
            factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
            x *= factor * tl.load(norm + dim, dim < DIM, 0)
            partner *= factor * tl.load(norm + other, turns, 0)
        cos, sin = tl.load(angles + dim % PAIRS, turns, 1), tl.load(angles + PAIRS + dim % PAIRS, turns, 0)
        x = x * cos + partner * tl.where(dim < PAIRS, -sin, sin)
    return x


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for each row and kv head."""
    wait_for_inputs(PDL)
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dim, member = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_GROUP)[:, None]
    source, head = qkv + row * (GROUP + 2) * KV_HEADS * DIM, kv_head * GROUP + member
    if PAIRS:
        angles += row * 2 * PAIRS
    slot, in_group = tl.load(slots + row).to(tl.int64), (dim < DIM) & (member < GROUP)
    query = _rotated(source + head * DIM, in_group, dim, query_norm, angles, eps, DIM, PAIRS)
    source += (GROUP * KV_HEADS + kv_head) * DIM
    key = _rotated(source, dim < DIM, dim, key_norm, angles, eps, DIM, PAIRS)
    value = tl.load(source + KV_HEADS * DIM + dim, dim < DIM)
    stored = dim < tl.where(slot >= 0, DIM, 0)
    place = ((slot // BLOCK * KV_HEADS + kv_head) * BLOCK + slot % BLOCK) * DIM + dim
    tl.store(queries + (row * GROUP * KV_HEADS + head) * DIM + dim, query, in_group)
    tl.store(keys + place, key, stored)
    tl.store(values + place, value, stored)


@triton.jit(do_not_specialize=["splits"], do_not_specialize_on_alignment=["tiles"])
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    splits: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SINGLE: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program's LINES are the query heads of one token and kv head if SINGLE, else one head's tokens.

    A single token's context may be split among programs. The last of them to finish joins their results.
    """
    tile, split = tl.program_id(0), tl.program_id(2)
    blocks, row, count = (
        tl.load(tiles + 3 * tile),
        tl.load(tiles + 3 * tile + 1),
        tl.load(tiles + 3 * tile + 2),
    )
    line, dim = tl.arange(0, LINES)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    if SINGLE:
        kv_head, token, head, real = tl.program_id(1), line * 0, tl.program_id(1) * GROUP + line, line < GROUP
    else:
        kv_head, token, head, real = (
            tl.program_id(1) // GROUP,
            line,
            tl.program_id(1) + line * 0,
            line < count,
        )
    first_position = tl.load(positions + row)
    start, stop = first_position * 0, first_position + count
    if WINDOW:
        start = tl.maximum(first_position + 1 - WINDOW, 0) // KEYS * KEYS
    share = tl.cdiv(tl.maximum(tl.cdiv(stop - start, splits), SHORTEST_SPLIT), KEYS) * KEYS
    parts = tl.cdiv(stop - start, share)
    # No kernel writes the tiles or the positions, so they could be read early.
    wait_for_inputs(PDL)
    if count == 0 or split >= parts:
        return

    place = ((row + token).to(tl.int64) * GROUP * KV_HEADS + head) * DIM + dim
    query = tl.load(queries + place, real & (dim < DIM), 0)
    peak, total = tl.full((LINES, 1), HIDDEN, tl.float32), tl.zeros((LINES, 1), tl.float32)
    sums = tl.zeros((LINES, PADDED_DIM), tl.float32)
    for first in range(start + split * share, tl.minimum(stop, start + (split + 1) * share), KEYS):
        at = first + tl.arange(0, KEYS)
        block = tl.load(table + blocks + at // BLOCK, at < stop, 0).to(tl.int64)
        cached = (((block * KV_HEADS + kv_head) * BLOCK + at % BLOCK) * DIM)[:, None] + dim
        written = (at < stop)[:, None] & (dim < DIM)
        key, value = tl.load(keys + cached, written, 0), tl.load(values + cached, written, 0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        distance = first_position + token - at[None, :]
        seen = distance >= 0
        if WINDOW:
            seen &= distance < WINDOW
        scores = tl.where(seen, scores, HIDDEN)
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, fading = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fading + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(value.dtype), value, sums * fading, input_precision="ieee")
        peak = higher

    if partial is not None:  # noqa: SIM102 (the first is decided when compiling)
        if parts > 1:
            unit = tile * KV_HEADS + kv_head
            lines = partial + (unit * splits * LINES + line) * (PADDED_DIM + 4)
            own = lines + split * LINES * (PADDED_DIM + 4)
            tl.store(own + dim, sums, real)
            tl.store(own + PADDED_DIM, peak, real)
            tl.store(own + PADDED_DIM + 1, total, real)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + unit, 1) != parts - 1:
                return
            tl.store(arrivals + unit, 0)
            peak, total, sums = peak * 0 + HIDDEN, total * 0, sums * 0
            for part in range(parts):
                theirs = lines + part * LINES * (PADDED_DIM + 4)
                their_peak = tl.load(theirs + PADDED_DIM, real, 0, cache_modifier=".cg")
                joint = tl.maximum(peak, their_peak)
                kept, added = tl.exp(peak - joint), tl.exp(their_peak - joint)
                total = total * kept + tl.load(theirs + PADDED_DIM + 1, real, 1, cache_modifier=".cg") * added
                sums = sums * kept + tl.load(theirs + dim, real, 0, cache_modifier=".cg") * added
                peak = joint
    tl.store(out + place, sums / total, real & (dim < DIM))
