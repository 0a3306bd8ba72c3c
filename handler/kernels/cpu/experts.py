"""Experts on a CPU: sort the (token, expert) pairs by expert, and run two grouped GEMMs over them."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..gating import Gate
from .matrix import PanelMatrix
from .scalars import floats, longs, sigmoid
from .target import kernel, routine, thread_count


def run_experts(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: PanelMatrix, down: PanelMatrix, gate: Gate
) -> Tensor:
    """Each row of `x` through its `chosen` experts, summed by their `shares`. The result is float32."""
    x, chosen, shares = x.float().contiguous(), chosen.long().contiguous(), shares.float().contiguous()
    (tokens, top_k), hidden, inner = chosen.shape, gate_up.in_features, down.in_features
    pairs, wide, padded = tokens * top_k, gate_up.padded_outputs, down.padded_outputs
    # Each pair's place in the sorted order, and then the segments.
    table = torch.empty(pairs + 3 * down.experts, dtype=torch.int64)
    places = table.data_ptr()
    segments = places + 8 * pairs
    # The stages write to these two by turns.
    first, second = x.new_empty((pairs, max(hidden, inner))), x.new_empty((pairs, max(wide, padded)))
    inputs, outputs, out = first.data_ptr(), second.data_ptr(), torch.empty_like(x)
    thread_count()
    count = _dispatch(x.data_ptr(), chosen.data_ptr(), tokens, top_k, hidden, down.experts, places, inputs)
    gate_up.multiply_grouped(inputs, pairs, outputs, segments, count)
    _activate(outputs, inputs, pairs, inner, wide, *gate)
    down.multiply_grouped(inputs, pairs, outputs, segments, count)
    _combine(outputs, padded, places, shares.data_ptr(), out.data_ptr(), tokens, top_k, hidden)
    return out


@routine
def _sort(chosen: Any, pairs: int, experts: int, places: Any, segments: Any) -> int:
    """A counting sort. It gives the number of segments, one for each expert that was chosen."""
    cursors = np.zeros(experts, np.int64)
    for pair in range(pairs):
        # The choices of a padding row may be anything.
        places[pair] = min(max(chosen[pair], 0), experts - 1)
        cursors[places[pair]] += 1
    count = start = 0
    for expert in range(experts):
        rows, cursors[expert] = cursors[expert], start
        if rows:
            segments[3 * count], segments[3 * count + 1], segments[3 * count + 2] = expert, start, rows
            count, start = count + 1, start + rows
    for pair in range(pairs):
        expert = places[pair]
        places[pair] = cursors[expert]
        cursors[expert] += 1
    return count


@routine
def _spread(x: int, token: int, top_k: int, width: int, places: int, out: int) -> None:
    source = floats(x + 4 * width * token)
    for pair in range(token * top_k, (token + 1) * top_k):
        target = floats(out + 4 * width * longs(places)[pair])
        for index in range(width):
            target[index] = source[index]


@kernel
def _dispatch(
    x: int, chosen: int, tokens: int, top_k: int, width: int, experts: int, places: int, out: int
) -> int:
    pairs = tokens * top_k
    count: int = _sort(longs(chosen), pairs, experts, longs(places), longs(places + 8 * pairs))
    if tokens == 1:
        _spread(x, 0, top_k, width, places, out)
    else:
        for token in prange(tokens):
            _spread(x, np.int64(token), top_k, width, places, out)
    return count


@routine
def _activate_row(
    source: int, out: int, width: int, linear: float, cubic: float, limit: float, offset: float
) -> None:
    gates, ups, target = floats(source), floats(source + 4 * width), floats(out)
    slope, bend, most, shift = np.float32(linear), np.float32(cubic), np.float32(limit), np.float32(offset)
    for index in range(width):
        x, up = gates[index], ups[index]
        # Written so that NaN passes.
        x = most if x > most else x
        up = most if up > most else up
        up = -most if up < -most else up
        target[index] = x * sigmoid(x * (slope + bend * x * x)) * (up + shift)


@kernel
def _activate(
    x: int,
    out: int,
    rows: int,
    width: int,
    stride: int,
    linear: float,
    cubic: float,
    limit: float,
    offset: float,
) -> None:
    for unsigned in prange(rows):
        row = np.int64(unsigned)
        _activate_row(x + 4 * stride * row, out + 4 * width * row, width, linear, cubic, limit, offset)


@routine
def _combine_row(
    x: int, stride: int, places: int, shares: int, out: int, token: int, top_k: int, width: int
) -> None:
    target = floats(out + 4 * width * token)
    for index in range(width):
        target[index] = 0
    for pair in range(token * top_k, (token + 1) * top_k):
        source, share = floats(x + 4 * stride * longs(places)[pair]), floats(shares)[pair]
        for index in range(width):
            target[index] += share * source[index]


@kernel
def _combine(
    x: int, stride: int, places: int, shares: int, out: int, tokens: int, top_k: int, width: int
) -> None:
    if tokens == 1:
        _combine_row(x, stride, places, shares, out, 0, top_k, width)
    else:
        for token in prange(tokens):
            _combine_row(x, stride, places, shares, out, np.int64(token), top_k, width)
