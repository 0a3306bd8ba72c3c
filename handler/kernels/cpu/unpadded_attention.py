"""Attention with no KV cache, over texts that lie end to end. A thread takes one text's head at a time."""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from .kv_cache import whole_panels
from .scalars import ONE, claim, exp, floats, keep_alive, longs
from .target import PANEL, TILE_ROWS, kernel, routine, thread_count
from .tile import CACHE_LINE, FLOAT32, tile
from .vectors import (
    VECTOR_BYTES,
    add,
    broadcast,
    largest_lane,
    load,
    maximum,
    multiply,
    store,
    sum_of_lanes,
)

_NO_SCORE, _ZERO = np.float32(-1e30), np.float32(0)
# Weights that small count for nothing, and as subnormal numbers they would be slow.
_NEGLIGIBLE = np.float32(-60)


@routine
def _gather(key: Any, value: Any, count: int, size: int, keys: int, values: int) -> None:
    """Write a head's keys and values as panels. Lanes past `count` keep older keys, and are masked."""
    for token in range(count):
        source = floats(key[0] + token * key[1])
        target = floats(keys + 4 * (token // PANEL * PANEL * size + token % PANEL))
        for index in range(size):
            target[index * PANEL] = source[index]
        for offset in range(0, 4 * size, VECTOR_BYTES):
            store(values + offset * count + token * VECTOR_BYTES, load(value[0] + token * value[1] + offset))


@routine
def _exponentiate(scores: int, rows: int, padded: int, seen: int, causal: int, scale: Any) -> None:
    """Rows are short, so only `exp` is left to Numba's vectorizer, as one loop over them all."""
    stride = 4 * padded
    for row in range(rows):
        own, peaks = scores + row * stride, broadcast(_NO_SCORE)
        for index in range(seen - causal * (rows - 1 - row), padded):
            floats(own)[index] = _NO_SCORE
        for at in range(own, own + stride, VECTOR_BYTES):
            peaks = maximum(peaks, load(at))
        shift = broadcast(-largest_lane(peaks))
        for at in range(own, own + stride, VECTOR_BYTES):
            store(at, multiply(add(load(at), shift), broadcast(scale)))
    weights = floats(scores)
    for index in range(rows * padded):
        weights[index] = exp(weights[index]) if not weights[index] < _NEGLIGIBLE else _ZERO


@routine
def _normalize(weights: int, padded: int, out: int, size: int) -> None:
    totals = broadcast(_ZERO)
    for at in range(weights, weights + 4 * padded, VECTOR_BYTES):
        totals = add(totals, load(at))
    share = broadcast(ONE / sum_of_lanes(totals))
    for at in range(out, out + 4 * size, VECTOR_BYTES):
        store(at, multiply(load(at), share))


@routine
def _attend_head(
    head: Any, queries: int, count: int, size: int, causal: int, scale: Any, scratch: Any
) -> None:
    (query, key, value, out), (zeros, scores, keys, values) = head, scratch
    _gather(key, value, count, size, keys, values)
    tiles, nothing = (queries + TILE_ROWS - 1) // TILE_ROWS, (zeros, 0)
    for number in range(tiles):
        first = number * queries // tiles
        rows = (number + 1) * queries // tiles - first
        seen = first + rows if causal else count
        padded, own = whole_panels(seen), (query[0] + first * query[1], query[1])
        for column in range(0, padded, PANEL):
            panel = (keys + 4 * size * column, 4 * PANEL, size, 1)
            tile(FLOAT32, rows, own, panel, nothing, (scores + 4 * column, 4 * padded), nothing)
        _exponentiate(scores, rows, padded, seen, causal, scale)
        for column in range(0, size, PANEL):
            panel = (values + 4 * column * count, VECTOR_BYTES, seen, 1)
            sums = out[0] + first * out[1] + 4 * column
            tile(FLOAT32, rows, (scores, 4 * padded), panel, nothing, (sums, out[1]), nothing)
        for row in range(rows):
            _normalize(scores + 4 * padded * row, padded, out[0] + (first + row) * out[1], size)


@routine
def _attend_heads(counter: Any, tensors: Any, texts: Any, shape: Any, scale: float) -> None:
    query, key, value, out = tensors
    (starts, text_count, longest), (heads, group, size, causal, pooled) = texts, shape
    padded = whole_panels(longest)
    memory = np.zeros(CACHE_LINE + PANEL + (TILE_ROWS + 2 * size) * padded, np.float32)
    zeros = np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % CACHE_LINE
    scores = zeros + 4 * PANEL
    keys = scores + 4 * TILE_ROWS * padded
    scratch = (zeros, scores, keys, keys + 4 * size * padded)
    item = claim(counter)
    while item < text_count * heads:
        text, head = divmod(item, heads)
        start, kv_head = longs(starts)[text], head // group
        count = longs(starts)[text + 1] - start
        first, queries = (text, 1) if pooled else (start, count)
        own = (
            _rows(query, head, first),
            _rows(key, kv_head, start),
            _rows(value, kv_head, start),
            _rows(out, head, first),
        )
        _attend_head(own, queries, count, size, causal, np.float32(scale), scratch)
        item = claim(counter)
    keep_alive(memory)


@routine
def _rows(tensor: Any, head: int, token: int) -> tuple[int, int]:
    address, head_stride, token_stride = tensor
    return address + head * head_stride + token * token_stride, token_stride


@kernel
def _attention(tensors: Any, texts: Any, shape: Any, scale: float, threads: int) -> None:
    counter = np.zeros(1, np.int64)
    for _thread in prange(threads):
        _attend_heads(counter, (tensors[0:3], tensors[3:6], tensors[6:9], tensors[9:12]), texts, shape, scale)


def unpadded_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float, causal: bool
) -> Tensor:
    """From [heads, tokens, size], with any strides, to float32 [tokens, heads, size].

    The query may instead hold one token of each text, which attends to all of that text.
    """
    heads, rows, size = query.shape
    starts = np.array([0, *accumulate(lengths)], np.int64)
    pooled = rows != starts[-1]
    fits = key.shape == value.shape and key.shape[1:] == (starts[-1], size) and heads % key.shape[0] == 0
    if not fits or (pooled and (causal or rows != len(lengths))):
        raise ValueError("the queries, keys and values do not fit each other")
    if size % PANEL:
        query, key, value = (pad(each, (0, -size % PANEL)) for each in (query, key, value))
        return unpadded_attention(query, key, value, lengths, scale, causal)[..., :size]
    out = torch.empty(rows, heads, size, dtype=torch.float32)
    given = [(each if each.stride(2) == 1 else each.contiguous()).float() for each in (query, key, value)]
    tensors = [(each.data_ptr(), 4 * each.stride(0), 4 * each.stride(1)) for each in given]
    _attention(
        (*chain(*tensors), out.data_ptr(), 4 * size, 4 * size * heads),
        (starts.ctypes.data, len(lengths), max(lengths)),
        (heads, heads // key.shape[0], size, int(causal), int(pooled)),
        float(scale),
        thread_count(),
    )
    return out
