"""Attention with no KV cache, over texts that lie end to end. A thread takes one text's head at a time."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .kv_cache import whole_panels
from .scalars import ONE, claim, exp, floats, keep_alive, larger, longs
from .target import PANEL, TILE_ROWS, kernel, routine, thread_count
from .tile import CACHE_LINE, FLOAT32, tile

_NO_SCORE = np.float32(-1e30)


@routine
def _gather(sources: Any, count: int, size: int, scale: Any, keys: int, values: int) -> None:
    """Write a head's scaled keys as panels, and its values as rows of whole panels."""
    (key, key_stride), (value, value_stride) = sources
    width, last_panel = whole_panels(size), floats(keys + 4 * size * (whole_panels(count) - PANEL))
    for index in range(size * PANEL):
        last_panel[index] = 0
    for token in range(count):
        source = floats(key + token * key_stride)
        target = floats(keys + 4 * (token // PANEL * PANEL * size + token % PANEL))
        for index in range(size):
            target[index * PANEL] = source[index] * scale
        source, target = floats(value + token * value_stride), floats(values + 4 * width * token)
        for index in range(size):
            target[index] = source[index]


@routine
def _softmax_row(scores: Any, visible: int, padded: int) -> Any:
    """Turn scores into weights, and return their sum. Whole panels vectorize with no remainder."""
    for index in range(visible, padded):
        scores[index] = _NO_SCORE
    peak, total = _NO_SCORE, np.float32(0)
    for index in range(padded):
        peak = larger(peak, scores[index])
    for index in range(padded):
        weight = exp(scores[index] - peak)
        scores[index] = weight
        total += weight
    for index in range(visible, padded):
        scores[index] = 0
    return total


@routine
def _attend_head(query: Any, out: Any, count: int, size: int, causal: int, scratch: Any) -> None:
    zeros, totals, sums, scores, keys, values = scratch
    width, tiles = whole_panels(size), (count + TILE_ROWS - 1) // TILE_ROWS
    for number in range(tiles):
        first = number * count // tiles
        rows = (number + 1) * count // tiles - first
        seen = first + rows if causal else count
        padded, own = whole_panels(seen), (query[0] + first * query[1], query[1])
        for column in range(0, padded, PANEL):
            panel = (keys + 4 * size * column, 4 * PANEL, size, 1)
            tile(FLOAT32, rows, own, panel, (zeros, 0), (scores + 4 * column, 4 * padded), (zeros, 0))
        for row in range(rows):
            visible = first + row + 1 if causal else count
            floats(totals)[row] = _softmax_row(floats(scores + 4 * padded * row), visible, padded)
        for column in range(0, width, PANEL):
            panel = (values + 4 * column, 4 * width, seen, 1)
            tile(
                FLOAT32,
                rows,
                (scores, 4 * padded),
                panel,
                (zeros, 0),
                (sums + 4 * column, 4 * width),
                (zeros, 0),
            )
        for row in range(rows):
            source, target = floats(sums + 4 * width * row), floats(out[0] + (first + row) * out[1])
            share = ONE / floats(totals)[row]
            for index in range(size):
                target[index] = source[index] * share


@routine
def _attend_heads(counter: Any, tensors: Any, texts: Any, shape: Any, scale: float) -> None:
    query, key, value, out = tensors
    (starts, text_count, longest), (heads, group, size, causal) = texts, shape
    width, padded = whole_panels(size), whole_panels(longest)
    memory = np.zeros(CACHE_LINE + 2 * PANEL + TILE_ROWS * (width + padded) + 2 * padded * width, np.float32)
    zeros = np.int64(memory.ctypes.data) + -np.int64(memory.ctypes.data) % CACHE_LINE
    sums = zeros + 8 * PANEL
    scores = sums + 4 * TILE_ROWS * width
    keys = scores + 4 * TILE_ROWS * padded
    values = keys + 4 * padded * width
    scratch = (zeros, zeros + 4 * PANEL, sums, scores, keys, values)
    item = claim(counter)
    while item < text_count * heads:
        text, head = divmod(item, heads)
        start = longs(starts)[text]
        count = longs(starts)[text + 1] - start
        sources = (_rows(key, head // group, start), _rows(value, head // group, start))
        _gather(sources, count, size, np.float32(scale), keys, values)
        _attend_head(_rows(query, head, start), _rows(out, head, start), count, size, causal, scratch)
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
    """From [heads, tokens, size], with any strides, to float32 [tokens, heads, size]."""
    heads, tokens, size = query.shape
    if (
        key.shape != value.shape
        or key.shape[1:] != (sum(lengths), size)
        or tokens != sum(lengths)
        or heads % len(key)
    ):
        raise ValueError("the queries, keys and values do not fit each other")
    out = torch.empty(tokens, heads, size, dtype=torch.float32)
    given = [(each if each.stride(2) == 1 else each.contiguous()).float() for each in (query, key, value)]
    tensors = [
        (each.data_ptr(), 4 * each.stride(0), 4 * each.stride(1)) for each in (*given, out.transpose(0, 1))
    ]
    starts = np.cumsum([0, *lengths], dtype=np.int64)
    texts = (starts.ctypes.data, len(lengths), max(lengths))
    _attention(
        sum(tensors, ()), texts, (heads, heads // len(key), size, int(causal)), float(scale), thread_count()
    )
    return out
