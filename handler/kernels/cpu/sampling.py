"""Picking tokens without a sort, in a few vectorized passes over each row.

A bisection finds the k-th score. The nucleus needs no search: if the best draw lies outside it, so does all
that ranks lower, and the draw is repeated among the tokens above. The first draw stands with chance `top_p`.

A *bound* is (score, token), and stands for the tokens that rank above it.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from ..sampling import FIRST_MIX, LEAST_UNIFORM, MOST_UNIFORM, NO_TOKEN, SECOND_MIX, SPREAD
from .scalars import bits_of, exp, float_from, floats, larger, longs
from .target import kernel, routine, thread_count

_BLOCK = 256
_ZERO, _INFINITY, _LOWEST = np.float32(0), np.float32(np.inf), np.finfo(np.float32).min
_LEAST, _MOST = np.float32(LEAST_UNIFORM), np.float32(MOST_UNIFORM)
# Unsigned, because signed overflow is undefined.
_SPREAD, _FIRST_MIX, _SECOND_MIX = (np.uint64(each % 2**64) for each in (SPREAD, FIRST_MIX, SECOND_MIX))
# No noise makes up for this much, and less would lead to subnormal numbers, which are slow.
_HOPELESS = np.float32(-60)
# The noise is above -3, so the top token always beats this.
_BEATEN = -3.0


@routine
def _highest(scores: int, width: int) -> int:
    peak, where, unordered = -_INFINITY, 0, np.int32(0)
    for start in range(0, width, _BLOCK):
        block, most = floats(scores + 4 * start), -_INFINITY
        for index in range(min(_BLOCK, width - start)):
            most = larger(most, block[index])
            unordered = np.int32(unordered | np.int32(block[index] != block[index]))
        if most > peak:
            peak, where = most, start
    if unordered or abs(peak) == _INFINITY:
        return NO_TOKEN
    while floats(scores)[where] != peak:
        where += 1
    return where


@routine
def _ordinal(score: Any) -> Any:
    """A float's place among all floats."""
    bits = bits_of(score)
    return np.int32(-(bits & 0x7FFFFFFF)) if bits < 0 else bits


@routine
def _from_ordinal(place: Any) -> Any:
    return -float_from(np.int32(-place)) if place < 0 else float_from(place)


@routine
def _kth_score(scores: Any, width: int, k: int, peak: Any) -> Any:
    """Both ends of the interval move on to actual scores, so that ties end the search early."""
    low, high = -_INFINITY, peak
    while low < high:
        pivot = larger(np.float32((np.float64(low) + high) / 2), _LOWEST)
        pivot = pivot if pivot > low else high
        # Distances wrap around, so the least is to the next score up, and the most to the next one down.
        origin, count, least, most = _ordinal(pivot), np.int32(0), np.uint32(2**32 - 1), np.uint32(0)
        for token in range(width):
            count = np.int32(count + np.int32(scores[token] >= pivot))
            distance = np.uint32(_ordinal(scores[token]) - origin)
            least, most = min(least, distance), max(most, distance)
        if count >= k:
            low = _from_ordinal(np.int32(origin + least))
        if count <= k:
            high = low if count == k else _from_ordinal(np.int32(origin + most))
    return low


@routine
def _is_above(score: Any, token: int, bound: Any) -> Any:
    return (score > bound[0]) | (score == bound[0]) & (np.int32(token) > np.int32(bound[1]))


@routine
def _scaled(score: Any, scaling: Any) -> Any:
    peak, temperature = scaling
    return larger((score - peak) / temperature, _HOPELESS)


@routine
def _mass(scores: Any, width: int, scaling: Any, bound: Any) -> Any:
    total = _ZERO
    for token in range(width):
        weight = exp(_scaled(scores[token], scaling))
        total += weight if _is_above(scores[token], token, bound) else _ZERO
    return total


@routine
def _uniform(key: int, token: int) -> Any:
    bits = np.uint64(key) + np.uint64(token) * _SPREAD
    bits = (bits ^ np.uint64(np.int64(bits) >> 31)) * _FIRST_MIX
    bits = (bits ^ np.uint64(np.int64(bits) >> 31)) * _SECOND_MIX
    return -larger(-larger(abs(np.float32(np.int64(bits))) * _LEAST, _LEAST), -_MOST)


@routine
def _best_draw(scores: int, width: int, scaling: Any, bound: Any, least_scaled: Any, key: int) -> int:
    """The noise is at most -log(u), so a token can lead only if its weight passes u * exp(best so far)."""
    best, chosen, bar = _BEATEN, NO_TOKEN, np.float32(np.exp(_BEATEN))
    for start in range(0, width, _BLOCK):
        block, count, most, margin = floats(scores + 4 * start), min(_BLOCK, width - start), -_INFINITY, _ZERO
        for index in range(count):
            most = larger(most, block[index])
        if most < bound[0] or _scaled(most, scaling) < least_scaled:
            continue
        for index in range(count):
            excess = exp(_scaled(block[index], scaling)) - bar * _uniform(key, start + index)
            margin = larger(margin, excess if block[index] >= bound[0] else _ZERO)
        for index in range(count if margin > 0 else 0):
            scaled = _scaled(block[index], scaling)
            if scaled >= least_scaled and _is_above(block[index], start + index, bound):
                uniform = _uniform(key, start + index)
                if exp(scaled) > bar * uniform:
                    perturbed = scaled - np.log(-np.log1p(-np.float64(uniform)))
                    if perturbed > best:
                        # The bar is a little low, to allow for rounding.
                        best, chosen, bar = perturbed, start + index, np.float32(np.exp(perturbed - 1e-3))
    return chosen


@routine
def _pick(address: int, width: int, options: Any, out: int) -> None:
    scores, token = floats(address), _highest(address, width)
    if token != NO_TOKEN and options.temperature > 0:
        scaling, least_scaled = (scores[token], options.temperature), np.log(options.min_p)
        floor = _kth_score(scores, width, options.top_k, scores[token]) if options.top_k else -_INFINITY
        bound = (floor, np.int64(-1))
        wanted = options.top_p * _mass(scores, width, scaling, bound) if options.top_p < 1 else _INFINITY
        while True:
            token = _best_draw(address, width, scaling, bound, least_scaled, options.key)
            bound = (scores[token], token)
            ahead = _mass(scores, width, scaling, bound) if options.top_p < 1 else _ZERO
            if ahead == 0 or ahead < wanted:
                break
    longs(out)[0] = token


@kernel
def _pick_rows(scores: int, row_bytes: int, width: int, options: Any, out: int) -> None:
    if len(options) == 1:
        _pick(scores, width, options[0], out)
    else:
        for index in prange(len(options)):
            row = np.int64(index)
            _pick(scores + row * row_bytes, width, options[row], out + 8 * row)


def pick_tokens(scores: Tensor, options: Any) -> Tensor:
    thread_count()
    scores = scores.float() if scores.stride(1) == 1 else scores.float().contiguous()
    tokens = torch.empty(len(options), dtype=torch.int64)
    _pick_rows(scores.data_ptr(), 4 * scores.stride(0), scores.shape[1], options, tokens.data_ptr())
    return tokens
