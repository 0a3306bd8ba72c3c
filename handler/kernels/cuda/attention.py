"""Paged attention with an online softmax, for prefill and decode alike.

A *line* is one query head of one row. A program takes LINES lines that share a kv head, so that it loads
each key once for all of them. The softmax works in base 2, which the GPU has an instruction for.
"""

import math

import triton
import triton.language as tl

from .kv_cache import BLOCK
from .launching import wait_for_inputs

# Split-KV shares out a context only in parts of at least this many keys.
SHORTEST_SPLIT = tl.constexpr(256)
# Not infinity, so that a line with nothing to see so far stays finite.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _first_visible(position: tl.tensor, window: int, chunk: int) -> tl.tensor:
    return tl.maximum(position + 1 - window, position // chunk * chunk)


@triton.jit
def _places(
    blocks: tl.tensor, first: int, stop: int, kv_head: int, KV_HEADS: tl.constexpr, KEYS: tl.constexpr
) -> tl.tensor:
    """Where KEYS keys from `first` on lie in the cache. Each block's table entry is loaded once."""
    key = tl.arange(0, KEYS)[:, None]
    block = tl.zeros((KEYS, 1), tl.int32)
    for index in tl.static_range((KEYS + BLOCK - 1) // BLOCK):
        entry = tl.load(blocks + first // BLOCK + index, first + index * BLOCK < stop, 0)
        block = tl.where(key // BLOCK == index, entry, block)
    if KEYS < BLOCK:
        key += first - first // BLOCK * BLOCK
    return ((block * KV_HEADS + kv_head) * BLOCK + key % BLOCK).to(tl.int64)


@triton.jit
def _join_splits(
    partial: tl.tensor, parts: int, real: tl.tensor, LINES: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sums and the denominator of all splits. `partial` points at each line's first split."""
    running_max, denominator = tl.full((LINES, 1), NO_SCORE, tl.float32), tl.zeros((LINES, 1), tl.float32)
    sums, column = tl.zeros((LINES, WIDTH), tl.float32), tl.arange(0, WIDTH)[None, :]
    for part in range(parts):
        theirs = partial + part * LINES * (WIDTH + 4)
        their_max = tl.load(theirs + WIDTH, real, 0, cache_modifier=".cg")
        new_max = tl.maximum(running_max, their_max)
        rescale, weight = tl.exp2(running_max - new_max), tl.exp2(their_max - new_max)
        denominator = (
            denominator * rescale + tl.load(theirs + WIDTH + 1, real, 1, cache_modifier=".cg") * weight
        )
        sums = sums * rescale + tl.load(theirs + column, real, 0, cache_modifier=".cg") * weight
        running_max = new_max
    return sums, denominator


@triton.jit(
    do_not_specialize=["split_tiles", "splits", "window", "chunk"],
    do_not_specialize_on_alignment=["positions", "kv_lengths", "table_offsets", "table", "tiles"],
)
def attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    kv_lengths: tl.tensor,
    table_offsets: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,
    sinks: tl.tensor,
    relative_bias: tl.tensor,
    partial: tl.tensor,
    arrivals: tl.tensor,
    split_tiles: int,
    splits: int,
    scale: float,
    window: int,
    chunk: int,
    SOFTCAP: tl.constexpr,
    DISTANCES: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    LINES: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (kv head and piece of a tile's lines, tile and split). `window` and `chunk` are never 0.

    With split-KV, the first `split_tiles` tiles have `splits` programs each, and the last of those to finish
    joins their results.
    """
    index = tl.program_id(1)
    if partial is None:
        tile, split, most_parts = index, 0, 1
    else:
        is_split = index < split_tiles * splits
        tile = tl.where(is_split, index // splits, index - split_tiles * (splits - 1))
        split, most_parts = tl.where(is_split, index % splits, 0), tl.where(is_split, splits, 1)
    pieces = tl.num_programs(0) // KV_HEADS
    kv_head, first_line = tl.program_id(0) // pieces, tl.program_id(0) % pieces * LINES
    row, lines = tl.load(tiles + 2 * tile), tl.load(tiles + 2 * tile + 1) * GROUP
    busy = first_line < lines
    first_row = row + first_line // GROUP
    last_row = row + (tl.minimum(first_line + LINES, lines) - 1) // GROUP
    # Some line sees each key in [start, stop), and every line sees those in [common_start, common_stop).
    start = _first_visible(tl.load(positions + first_row, busy, 0), window, chunk)
    common_start = _first_visible(tl.load(positions + last_row, busy, 0), window, chunk)
    common_stop, stop = tl.load(kv_lengths + first_row, busy, 0), tl.load(kv_lengths + last_row, busy, 0)
    blocks, origin = table + tl.load(table_offsets + row, busy, 0), start // BLOCK * BLOCK
    share = tl.cdiv(tl.maximum(tl.cdiv(stop - origin, most_parts), SHORTEST_SPLIT), KEYS) * KEYS
    parts = tl.cdiv(stop - origin, share)
    # The batch was complete before the first layer began, so it could be read early.
    wait_for_inputs(PDL)
    if split >= parts:
        return

    line = first_line + tl.arange(0, LINES)[:, None]
    real, rows, head = line < lines, tl.minimum(row + line // GROUP, last_row), kv_head * GROUP + line % GROUP
    dim, value_dim = tl.arange(0, PADDED_DIM)[None, :], tl.arange(0, PADDED_VALUE_DIM)[None, :]
    own = rows.to(tl.int64) * GROUP * KV_HEADS + head
    query = tl.load(queries + own * DIM + dim, real & (dim < DIM), 0)
    position, line_stop = tl.load(positions + rows), tl.load(kv_lengths + rows)
    line_start = _first_visible(position, window, chunk)
    running_max, denominator = tl.full((LINES, 1), NO_SCORE, tl.float32), tl.zeros((LINES, 1), tl.float32)
    if sinks is not None:
        running_max = tl.where(split == 0, tl.load(sinks + head) * LOG2_E, running_max)
        denominator += tl.where(split == 0, 1.0, 0.0)
    sums = tl.zeros((LINES, PADDED_VALUE_DIM), tl.float32)
    origin += split * share
    place = _places(blocks, origin, stop, kv_head, KV_HEADS, KEYS)
    for first in range(origin, tl.minimum(stop, origin + share), KEYS):
        at = first + tl.arange(0, KEYS)
        written = ((at >= start) & (at < stop))[:, None]
        key = tl.load(keys + place * DIM + dim, written & (dim < DIM), 0)
        value = tl.load(values + place * VALUE_DIM + value_dim, written & (value_dim < VALUE_DIM), 0)
        # The table is read one iteration ahead. Otherwise Triton spends half of its stages on that.
        place = _places(blocks, first + KEYS, stop, kv_head, KV_HEADS, KEYS)
        scores, factor = tl.dot(query, tl.trans(key), input_precision="ieee"), scale * LOG2_E
        if SOFTCAP > 0 or DISTANCES > 0:
            scores, factor = scores * scale, LOG2_E
        if SOFTCAP > 0:
            scores = SOFTCAP * (2 * tl.sigmoid(2 * scores / SOFTCAP) - 1)
        if DISTANCES > 0:
            distance = tl.minimum(tl.maximum(position - at[None, :], 0), DISTANCES - 1)
            scores += tl.load(relative_bias + head * DISTANCES + distance)
        # Only the diagonal and a window's far edge need a mask.
        if first < common_start or first + KEYS > common_stop:
            scores = tl.where((at[None, :] >= line_start) & (at[None, :] < line_stop), scores, -float("inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True) * factor)
        weights, rescale = tl.exp2(scores * factor - new_max), tl.exp2(running_max - new_max)
        denominator = denominator * rescale + tl.sum(weights, 1, keep_dims=True)
        sums = tl.dot(weights.to(value.dtype), value, sums * rescale, input_precision="ieee")
        running_max = new_max

    if partial is not None:  # noqa: SIM102 (the first is decided when compiling)
        if parts > 1:
            unit = tile * tl.num_programs(0) + tl.program_id(0)
            # A line's sums are followed by its running max and denominator, and padded to 16 bytes.
            first_split = unit * splits * LINES + line - first_line
            shared = partial + first_split * (PADDED_VALUE_DIM + 4)
            mine = shared + split * LINES * (PADDED_VALUE_DIM + 4)
            tl.store(mine + value_dim, sums, real)
            tl.store(mine + PADDED_VALUE_DIM, running_max, real)
            tl.store(mine + PADDED_VALUE_DIM + 1, denominator, real)
            tl.debug_barrier()
            if tl.atomic_add(arrivals + unit, 1) != parts - 1:
                return
            tl.store(arrivals + unit, 0)
            sums, denominator = _join_splits(shared, parts, real, LINES, PADDED_VALUE_DIM)
    tl.store(out + own * VALUE_DIM + value_dim, sums / denominator, real & (value_dim < VALUE_DIM))
