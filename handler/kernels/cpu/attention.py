"""Paged attention. A block's keys are stored transposed, so that both of its products are tiles.

keys    [block, kv head, head_dim, BLOCK]
values  [block, kv head, BLOCK, head_dim rounded up to PANEL]
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange

from ..interface import BLOCK
from .rows import norm_row
from .scalars import ONE, claim, exp, floats, ints, keep_alive, larger, shorts, sigmoid, to_bfloat16
from .target import PANEL, TILE_ROWS, kernel, routine
from .tile import BFLOAT16, CACHE_LINE, FLOAT32, tile

_TWO = np.float32(2)


@routine
def _rotate_head(head: int, head_dim: int, norm: int, eps: float, angles: int, pairs: int) -> None:
    if norm:
        norm_row(floats(head), floats(norm), floats(head), head_dim, eps)
    first, second = floats(head), floats(head + 4 * pairs)
    cos, sin = floats(angles), floats(angles + 4 * pairs)
    for index in range(pairs):
        x, y = first[index], second[index]
        first[index], second[index] = x * cos[index] - y * sin[index], y * cos[index] + x * sin[index]


@routine
def _write(source: Any, target: int, stride: int, count: int, item_bytes: int) -> None:
    if item_bytes == 2:
        for index in range(count):
            shorts(target)[index * stride] = to_bfloat16(source[index])
    else:
        for index in range(count):
            floats(target)[index * stride] = source[index]


@routine
def _store_head(row: int, kv_head: int, slot: int, shape: Any, cache: Any, rotation: Any, eps: float) -> None:
    """Rotate one token's key and the queries that share it, and store its key and value."""
    heads, kv_heads, head_dim, value_dim = shape
    keys, values, item_bytes = cache
    angles, pairs, query_norm, key_norm = rotation
    key = row + 4 * head_dim * (heads + kv_head)
    if pairs:
        group = heads // kv_heads
        for head in range(kv_head * group, (kv_head + 1) * group):
            _rotate_head(row + 4 * head_dim * head, head_dim, query_norm, eps, angles, pairs)
        _rotate_head(key, head_dim, key_norm, eps, angles, pairs)
    page, offset = slot // BLOCK * kv_heads + kv_head, slot % BLOCK
    _write(floats(key), keys + item_bytes * (page * head_dim * BLOCK + offset), BLOCK, head_dim, item_bytes)
    value = floats(key + 4 * head_dim * kv_heads)
    _write(value, values + item_bytes * (page * BLOCK + offset) * value_dim, 1, head_dim, item_bytes)


@routine
def _softmax(address: int, start: int, stop: int, length: int, scale: float, softcap: float) -> Any:
    """Exponentiate the scores in [start, stop), zero the rest up to `length`, and return their sum."""
    scores, count, factor = floats(address + 4 * start), stop - start, np.float32(scale)
    if softcap:
        inner, factor = np.float32(2 * scale / softcap), np.float32(softcap)
        for index in range(count):
            scores[index] = _TWO * sigmoid(scores[index] * inner) - ONE
    peak, total = scores[0], np.float32(0)
    for index in range(count):
        peak = larger(peak, scores[index])
    for index in range(count):
        weight = exp((scores[index] - peak) * factor)
        scores[index] = weight
        total += weight
    for index in range(start):
        floats(address)[index] = 0
    for index in range(count, length - start):
        scores[index] = 0
    return total


@routine
def _attend(
    layout: Any, piece: Any, shape: Any, cache: Any, window: int, scale: float, softcap: float, scratch: Any
) -> None:
    """Attention for one kv head and up to TILE_ROWS (token, query head) pairs of a tile."""
    qkv, out, position, blocks, kv_head, first_pair, pairs = piece
    heads, kv_heads, head_dim, value_dim = shape
    keys, values, item_bytes = cache
    zeros, totals, queries, sums, scores, score_stride = scratch
    group = heads // kv_heads
    stop = position + (first_pair + pairs - 1) // group + 1
    first_block = max(0, position + first_pair // group + 1 - window) // BLOCK if window else 0
    block_count, origin = (stop + BLOCK - 1) // BLOCK, first_block * BLOCK
    key_bytes, value_bytes = item_bytes * head_dim * BLOCK, item_bytes * value_dim * BLOCK

    for pair in range(pairs):
        token, head = divmod(first_pair + pair, group)
        query = qkv + 4 * head_dim * (token * (heads + 2 * kv_heads) + kv_head * group + head)
        _write(floats(query), queries + 4 * head_dim * pair, 1, head_dim, 4)
    for index in range(first_block, block_count):
        page = ints(blocks)[index] * kv_heads + kv_head
        last = index + 1 == block_count
        following = ints(blocks)[first_block if last else index + 1] * kv_heads + kv_head
        ahead = values + following * value_bytes if last else keys + following * key_bytes
        for column in range(0, min(BLOCK, stop - index * BLOCK), PANEL):
            tile(
                layout,
                pairs,
                (queries, 4 * head_dim),
                (keys + page * key_bytes + item_bytes * column, item_bytes * BLOCK, head_dim, 1),
                (zeros, 0),
                (scores + 4 * (index * BLOCK - origin + column), score_stride),
                (ahead + item_bytes * column * head_dim, CACHE_LINE),
            )
    for pair in range(pairs):
        end = position + (first_pair + pair) // group + 1
        start = max(0, end - window) if window else 0
        row = scores + pair * score_stride
        floats(totals)[pair] = _softmax(row, start - origin, end - origin, stop - origin, scale, softcap)
    for index in range(first_block, block_count):
        page = ints(blocks)[index] * kv_heads + kv_head
        ahead = values + (ints(blocks)[min(index + 1, block_count - 1)] * kv_heads + kv_head) * value_bytes
        depth = min(BLOCK, stop - index * BLOCK)
        for column in range(0, value_dim, PANEL):
            so_far = (sums + 4 * column, 4 * value_dim)
            tile(
                layout,
                pairs,
                (scores + 4 * (index * BLOCK - origin), score_stride),
                (values + page * value_bytes + item_bytes * column, item_bytes * value_dim, depth, 1),
                (zeros, 0) if index == first_block else so_far,
                so_far,
                (ahead + item_bytes * column * BLOCK, CACHE_LINE),
            )
    for pair in range(pairs):
        token, head = divmod(first_pair + pair, group)
        target = floats(out + 4 * head_dim * (token * heads + kv_head * group + head))
        source, share = floats(sums + 4 * value_dim * pair), ONE / floats(totals)[pair]
        for index in range(head_dim):
            target[index] = source[index] * share


@routine
def _attend_tiles(
    layout: Any, counter: Any, data: Any, shape: Any, cache: Any, window: int, scale: float, softcap: float
) -> None:
    qkv, out, positions, tiles, tile_count, table, table_width = data
    heads, kv_heads, head_dim, value_dim = shape
    # The odd cache line keeps the rows of scores from sharing cache sets.
    score_stride = 4 * BLOCK * table_width + CACHE_LINE
    memory = np.zeros(PANEL + TILE_ROWS * (1 + head_dim + value_dim + score_stride // 4), np.float32)
    zeros = np.int64(memory.ctypes.data)
    totals = zeros + 4 * PANEL
    queries = totals + 4 * TILE_ROWS
    sums = queries + 4 * TILE_ROWS * head_dim
    scratch = (zeros, totals, queries, sums, sums + 4 * TILE_ROWS * value_dim, score_stride)
    item = claim(counter)
    while item < tile_count * kv_heads:
        kv_head, index = divmod(item, tile_count)
        entry = ints(tiles + 12 * (tile_count - 1 - index))
        blocks, row, all_pairs = entry[0], entry[1], entry[2] * (heads // kv_heads)
        rows = (qkv + 4 * head_dim * row * (heads + 2 * kv_heads), out + 4 * head_dim * row * heads)
        place = (np.int64(ints(positions)[row]), table + 4 * blocks, kv_head)
        for first in range(0, all_pairs, TILE_ROWS):
            piece = rows + place + (first, min(TILE_ROWS, all_pairs - first))
            _attend(layout, piece, shape, cache, window, scale, softcap, scratch)
        item = claim(counter)
    keep_alive(memory)


@functools.cache
def attention_kernel(item_bytes: int) -> Callable[..., None]:
    """For a cache of bfloat16 (2 bytes) or float32 (4). The routines name the tuples' parts."""
    layout = BFLOAT16 if item_bytes == 2 else FLOAT32

    @kernel
    def attention(
        rows: int, slots: int, data: Any, shape: Any, cache: Any, rotation: Any, scoring: Any, threads: int
    ) -> None:
        heads, kv_heads, head_dim, _ = shape
        angles, pairs, query_norm, key_norm = rotation
        window, scale, softcap, eps = scoring
        for item in prange(rows * kv_heads):
            kv_head, row = divmod(np.int64(item), rows)
            address = data[0] + 4 * head_dim * (heads + 2 * kv_heads) * row
            turn = (angles + 8 * pairs * row, pairs, query_norm, key_norm)
            _store_head(address, kv_head, ints(slots)[row], shape, cache, turn, eps)
        counter = np.zeros(1, np.int64)
        for _thread in prange(threads):
            _attend_tiles(layout, counter, data, shape, cache, window, scale, softcap)

    return attention
