"""Paged attention with an online softmax, so that its scratch has one size for any context.

A *line* is one query head of one row. Up to TILE_ROWS lines of one kv head go through the keys together.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import prange

from ..interface import BLOCK
from .kv_cache import rope_and_store, whole_panels
from .scalars import ONE, claim, exp, floats, ints, keep_alive, larger, sigmoid
from .target import PANEL, TILE_ROWS, kernel, routine
from .tile import BFLOAT16, CACHE_LINE, FLOAT32, tile

# The keys that are scored between two updates of the softmax. Their scores stay in the nearest cache.
_SEGMENT = 16 * BLOCK
# The odd cache line keeps the lines' scores from sharing cache sets.
_SCORE_STRIDE = 4 * _SEGMENT + CACHE_LINE
# Not infinity, so that a line with nothing to see so far stays finite.
_NO_SCORE = np.float32(-1e30)
_TWO = np.float32(2)


@routine
def _first_visible(position: int, scoring: Any) -> int:
    window, chunk = scoring[0], scoring[1]
    start = max(0, position + 1 - window) if window else 0
    return max(start, position // chunk * chunk) if chunk else start


@routine
def _cap_and_bias(scores: Any, count: int, head: int, distance: int, scoring: Any) -> None:
    """`distance` is how far back the first of the scores' keys lies."""
    _, _, _, relative_bias, distances, _, softcap = scoring
    if softcap:
        inner, outer = np.float32(2 / softcap), np.float32(softcap)
        for index in range(count):
            scores[index] = outer * (_TWO * sigmoid(scores[index] * inner) - ONE)
    biases = floats(relative_bias + 4 * head * distances)
    for index in range(count if distances else 0):
        scores[index] += biases[min(max(distance - index, 0), distances - 1)]


@routine
def _update_softmax(scores: Any, count: int, state: Any) -> Any:
    """Turn scores into weights. `state` is (running max, denominator). Returns the earlier sums' rescale."""
    running_max, added = state[0], np.float32(0)
    for index in range(count):
        running_max = larger(running_max, scores[index])
    for index in range(count):
        weight = exp(scores[index] - running_max)
        scores[index] = weight
        added += weight
    rescale = exp(state[0] - running_max)
    state[0], state[1] = running_max, state[1] * rescale + added
    return rescale


@routine
def _score_keys(layout: Any, lines: int, segment: Any, pages: Any, head_dim: int, scratch: Any) -> None:
    origin, start, stop = segment
    blocks, kv_heads, keys, key_bytes, values, value_bytes = pages
    zeros, _, queries, _, scores = scratch
    item_bytes, first_block, last_block = key_bytes // (BLOCK * head_dim), start // BLOCK, (stop - 1) // BLOCK
    for index in range(first_block, last_block + 1):
        own = keys + ints(blocks)[index] * kv_heads * key_bytes
        if index < last_block:
            ahead = keys + ints(blocks)[index + 1] * kv_heads * key_bytes
        else:
            ahead = values + ints(blocks)[first_block] * kv_heads * value_bytes
        for column in range(0, min(BLOCK, stop - index * BLOCK), PANEL):
            tile(
                layout,
                lines,
                (queries, 4 * head_dim),
                (own + item_bytes * column, item_bytes * BLOCK, head_dim, 1),
                (zeros, 0),
                (scores + 4 * (index * BLOCK - origin + column), _SCORE_STRIDE),
                (ahead + item_bytes * column * head_dim, CACHE_LINE),
            )


@routine
def _add_values(
    layout: Any, lines: int, segment: Any, end: int, pages: Any, width: int, scratch: Any
) -> None:
    """Add the segment's weighted values, which are `width` wide, to the sums. The keys go on until `end`."""
    origin, start, stop = segment
    blocks, kv_heads, keys, key_bytes, values, value_bytes = pages
    _, _, _, sums, scores = scratch
    item_bytes = value_bytes // (BLOCK * width)
    for index in range(start // BLOCK, (stop - 1) // BLOCK + 1):
        first, last = max(start, index * BLOCK), min(stop, (index + 1) * BLOCK)
        own = values + ints(blocks)[index] * kv_heads * value_bytes + item_bytes * width * (first % BLOCK)
        ahead = own
        if last < stop:
            ahead = values + ints(blocks)[index + 1] * kv_heads * value_bytes
        elif last < end:
            ahead = keys + ints(blocks)[index + 1] * kv_heads * key_bytes
        for column in range(0, width, PANEL):
            so_far = (sums + 4 * column, 4 * width)
            tile(
                layout,
                lines,
                (scores + 4 * (first - origin), _SCORE_STRIDE),
                (own + item_bytes * column, item_bytes * width, last - first, 1),
                so_far,
                so_far,
                (ahead + item_bytes * column * BLOCK, CACHE_LINE),
            )


@routine
def _attend(
    layout: Any, piece: Any, step: Any, places: Any, shape: Any, pages: Any, scoring: Any, scratch: Any
) -> None:
    """Attention for some lines of one kv head. Line n is its query n % group, in row n // group."""
    kv_head, first_line, lines = piece
    qkv, row_bytes, out, _, _, _ = step
    positions, kv_lengths = ints(places[0]), ints(places[1])
    heads, kv_heads, head_dim, value_dim = shape
    _, states, queries, sums, scores = scratch
    sinks, scale = scoring[2], np.float32(scoring[5])
    group, width = heads // kv_heads, whole_panels(value_dim)

    for line in range(lines):
        row, member = divmod(first_line + line, group)
        head = kv_head * group + member
        source, query = (
            floats(qkv + row * row_bytes + 4 * head_dim * head),
            floats(queries + 4 * head_dim * line),
        )
        for index in range(head_dim):
            query[index] = source[index] * scale
        state = floats(states + 8 * line)
        state[0], state[1] = floats(sinks)[head] if sinks else _NO_SCORE, 1 if sinks else 0
    for index in range(lines * width):
        floats(sums)[index] = 0

    begin = _first_visible(int(positions[first_line // group]), scoring)
    end = int(kv_lengths[(first_line + lines - 1) // group])
    for origin in range(begin // BLOCK * BLOCK, end, _SEGMENT):
        segment = (origin, max(origin, begin), min(origin + _SEGMENT, end))
        _score_keys(layout, lines, segment, pages, head_dim, scratch)
        for line in range(lines):
            row, member = divmod(first_line + line, group)
            position, own = int(positions[row]), scores + line * _SCORE_STRIDE
            start = min(max(origin, _first_visible(position, scoring)), segment[2])
            stop = max(start, min(kv_lengths[row], segment[2]))
            visible = floats(own + 4 * (start - origin))
            _cap_and_bias(visible, stop - start, kv_head * group + member, position - start, scoring)
            rescale = _update_softmax(visible, stop - start, floats(states + 8 * line))
            for index in range(segment[1] - origin, start - origin):
                floats(own)[index] = 0
            for index in range(stop - origin, segment[2] - origin):
                floats(own)[index] = 0
            for index in range(width if origin > begin else 0):
                floats(sums + 4 * width * line)[index] *= rescale
        _add_values(layout, lines, segment, end, pages, width, scratch)

    for line in range(lines):
        row, member = divmod(first_line + line, group)
        target = floats(out + 4 * value_dim * (row * heads + kv_head * group + member))
        source, share = floats(sums + 4 * width * line), ONE / floats(states + 8 * line)[1]
        for index in range(value_dim):
            target[index] = source[index] * share


@routine
def _attend_tiles(
    layout: Any, counter: Any, step: Any, places: Any, shape: Any, cache: Any, scoring: Any
) -> None:
    _, _, _, _, tiles, tile_count = step
    heads, kv_heads, head_dim, value_dim = shape
    keys, values, table = cache
    group, width, item_bytes = heads // kv_heads, whole_panels(value_dim), 2 if layout == BFLOAT16 else 4
    key_bytes, value_bytes = item_bytes * BLOCK * head_dim, item_bytes * BLOCK * width
    memory = np.empty(
        CACHE_LINE + PANEL + TILE_ROWS * (2 + head_dim + width + _SCORE_STRIDE // 4), np.float32
    )
    zeros = np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % CACHE_LINE
    for index in range(PANEL):
        floats(zeros)[index] = 0
    scores = zeros + 4 * PANEL
    sums = scores + TILE_ROWS * _SCORE_STRIDE
    queries = sums + 4 * TILE_ROWS * width
    scratch = (zeros, queries + 4 * TILE_ROWS * head_dim, queries, sums, scores)
    item = claim(counter)
    while item < tile_count * kv_heads:
        # The last tiles have the most to do, so they go first.
        kv_head, index = divmod(item, tile_count)
        entry = ints(tiles + 8 * (tile_count - 1 - index))
        stop = (entry[0] + entry[1]) * group
        for line in range(entry[0] * group, stop, TILE_ROWS):
            blocks = table + 4 * ints(places[2])[entry[0]]
            own_keys, own_values = keys + kv_head * key_bytes, values + kv_head * value_bytes
            pages = (blocks, kv_heads, own_keys, key_bytes, own_values, value_bytes)
            piece = (kv_head, line, min(TILE_ROWS, stop - line))
            _attend(layout, piece, step, places, shape, pages, scoring, scratch)
        item = claim(counter)
    keep_alive(memory)


@functools.cache
def attention_kernel(item_bytes: int) -> Callable[..., None]:
    """For a cache of bfloat16 (2 bytes) or float32 (4). The routines name the tuples' parts."""
    layout = BFLOAT16 if item_bytes == 2 else FLOAT32

    @kernel
    def attention(
        step: Any, places: Any, shape: Any, cache: Any, rope: Any, scoring: Any, threads: int
    ) -> None:
        rows, kv_heads = step[3], shape[1]
        # One row is done sooner than other threads are woken.
        if rows == 1:
            for head in range(kv_heads):
                rope_and_store(item_bytes, np.int64(0), head, step, places, shape, cache, rope)
        else:
            for item in prange(rows * kv_heads):
                kv_head, row = divmod(np.int64(item), rows)
                rope_and_store(item_bytes, row, kv_head, step, places, shape, cache, rope)
        counter = np.zeros(1, np.int64)
        for _thread in prange(threads):
            _attend_tiles(layout, counter, step, places, shape, cache, scoring)

    return attention
