"""Picking tokens in one kernel, with a program for each row. `cpu.sampling` explains the method."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import made_current
from .. import sampling

_NO_TOKEN = tl.constexpr(sampling.NO_TOKEN)
_SPREAD = tl.constexpr(sampling.SPREAD)
_FIRST_MIX = tl.constexpr(sampling.FIRST_MIX)
_SECOND_MIX = tl.constexpr(sampling.SECOND_MIX)
_LEAST_UNIFORM = tl.constexpr(sampling.LEAST_UNIFORM)
_MOST_UNIFORM = tl.constexpr(sampling.MOST_UNIFORM)
_INFINITY = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)

_MOST_TOKENS_AT_ONCE = 4096


@triton.jit
def _load(scores: tl.tensor, tokens: tl.tensor, width: int) -> tl.tensor:
    return tl.load(scores + tokens, tokens < width, -_INFINITY).to(tl.float32)


@triton.jit
def _leader(values: tl.tensor, tokens: tl.tensor, width: int) -> tuple[tl.tensor, tl.tensor]:
    """The highest value, and the first token that has it."""
    most = tl.max(values)
    return most, tl.min(tl.where(values == most, tokens, width))


@triton.jit
def _highest(scores: tl.tensor, width: int, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    best, where = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = _load(scores, tokens, width)
        x = tl.where(x == x, x, _INFINITY)
        where, best = tl.where(x > best, tokens, where), tl.maximum(best, x)
    return _leader(best, where, width)


@triton.jit
def _kth_score(scores: tl.tensor, width: int, k: int, peak: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    low, high = tl.full((), -_INFINITY, tl.float32), peak
    while low < high:
        pivot = tl.maximum(low * 0.5 + high * 0.5, _LOWEST)
        pivot = tl.where(pivot > low, tl.minimum(pivot, high), high)
        counts = tl.zeros((BLOCK,), tl.int32)
        above, below = tl.full((BLOCK,), _INFINITY, tl.float32), tl.full((BLOCK,), -_INFINITY, tl.float32)
        for start in range(0, width, BLOCK):
            x = _load(scores, start + tl.arange(0, BLOCK), width)
            counts += (x >= pivot).to(tl.int32)
            above = tl.where(x >= pivot, tl.minimum(above, x), above)
            below = tl.where(x >= pivot, below, tl.maximum(below, x))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count == k, low, tl.where(count < k, tl.max(below), high))
    return low


@triton.jit
def _is_above(x: tl.tensor, tokens: tl.tensor, score: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (x > score) | (x == score) & (tokens > token)


@triton.jit
def _mass(
    scores: tl.tensor,
    width: int,
    peak: tl.tensor,
    sharpness: tl.tensor,
    score: tl.tensor,
    token: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    totals = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = _load(scores, tokens, width)
        totals += tl.where(_is_above(x, tokens, score, token), tl.exp((x - peak) * sharpness), 0.0)
    return tl.sum(totals)


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = key + tokens.to(tl.int64) * _SPREAD
    bits = (bits ^ (bits >> 31)) * _FIRST_MIX
    bits = (bits ^ (bits >> 31)) * _SECOND_MIX
    u = tl.minimum(tl.maximum(tl.abs(bits.to(tl.float32)) * _LEAST_UNIFORM, _LEAST_UNIFORM), _MOST_UNIFORM)
    # 1 - u would round a small u away.
    return -tl.log(tl.where(u < 0.01, u * (1 + u * (0.5 + u / 3)), -tl.log(1 - u)))


@triton.jit
def _best_draw(
    scores: tl.tensor,
    width: int,
    peak: tl.tensor,
    sharpness: tl.tensor,
    score: tl.tensor,
    token: tl.tensor,
    least_scaled: tl.tensor,
    key: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    best, where = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, width, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        x = _load(scores, tokens, width)
        scaled = (x - peak) * sharpness
        kept = _is_above(x, tokens, score, token) & (scaled >= least_scaled)
        perturbed = tl.where(kept, scaled + _noise(key, tokens), -_INFINITY)
        where, best = tl.where(perturbed > best, tokens, where), tl.maximum(best, perturbed)
    return _leader(best, where, width)[1]


@triton.jit
def pick(
    scores: tl.tensor, packed: tl.tensor, out: tl.tensor, row_stride: int, width: int, BLOCK: tl.constexpr
) -> None:
    """`packed` is the bytes of an array of ROW_OPTIONS."""
    row = tl.program_id(0).to(tl.int64)
    scores, options = scores + row * row_stride, packed + 24 * row
    key = tl.load(options.to(tl.pointer_type(tl.int64)))
    top_k = tl.load((options + 8).to(tl.pointer_type(tl.int32)))
    numbers = (options + 12).to(tl.pointer_type(tl.float32))
    temperature, top_p, min_p = tl.load(numbers), tl.load(numbers + 1), tl.load(numbers + 2)
    peak, token = _highest(scores, width, BLOCK)
    if tl.abs(peak) == _INFINITY:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 0:
        sharpness, score, token = (
            1 / temperature,
            tl.full((), -_INFINITY, tl.float32),
            tl.full((), -1, tl.int32),
        )
        if top_k > 0:
            score = _kth_score(scores, width, top_k, peak, BLOCK)
        wanted = tl.zeros((), tl.float32)
        if top_p < 1:
            wanted = top_p * _mass(scores, width, peak, sharpness, score, token, BLOCK)
        # The mass that ranks above the last draw, if that lay outside the nucleus.
        ahead = tl.full((), _INFINITY, tl.float32)
        while ahead > 0:
            token = _best_draw(scores, width, peak, sharpness, score, token, tl.log(min_p), key, BLOCK)
            score, ahead = tl.load(scores + token).to(tl.float32), tl.zeros((), tl.float32)
            if top_p < 1:
                ahead = _mass(scores, width, peak, sharpness, score, token, BLOCK)
                ahead = tl.where(ahead < wanted, 0.0, ahead)
    tl.store(out + row, token)


def pick_tokens(scores: Tensor, options: Any) -> Tensor:
    scores, (rows, width) = scores if scores.stride(1) == 1 else scores.contiguous(), scores.shape
    packed = torch.from_numpy(options.view("u1")).to(scores.device, non_blocking=True)
    tokens = scores.new_empty(rows, dtype=torch.int64)
    # The block must not depend on the rows, or a row's sums would round differently in other company.
    block = min(_MOST_TOKENS_AT_ONCE, triton.next_power_of_2(width))
    with made_current(scores.device):
        pick[(rows,)](scores, packed, tokens, scores.stride(0), width, block, num_warps=max(1, block // 256))
    return tokens
