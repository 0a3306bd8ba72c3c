"""Picking a token from each row of scores: the definition, in plain PyTorch, that the kernels follow.

The pick is the Gumbel-max trick: the highest sum of scaled score and noise, among the tokens that the cuts
leave. The noise is a hash of the row's key and the token. As in transformers, `top_k` keeps all that tie with
the k-th score, and `top_p` ranks the higher of two tied tokens first.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

# One row's options. A temperature of 0 is greedy, and a top_k of 0 cuts nothing.
ROW_OPTIONS = np.dtype(
    [("key", "i8"), ("top_k", "i4"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4")]
)
# Stands for the token of a row whose highest score is not finite.
NO_TOKEN = -1
# The hash's odd multipliers: one that spreads the tokens, and two that mix the bits.
SPREAD, FIRST_MIX, SECOND_MIX = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
# The noise is -log(-log(1 - u)), for a uniform u between these. Floats are finest near zero, where the rare
# large values come from.
LEAST_UNIFORM, MOST_UNIFORM = 2.0**-63, 1 - 2.0**-24

# ([rows, vocabulary], an array of ROW_OPTIONS) to int64 tokens. It waits for no device.
TokenPicker = Callable[[Tensor, Any], Tensor]

# A sort takes several times the memory of its rows.
_ROWS_AT_ONCE = 64


def pick_tokens(scores: Tensor, options: Any) -> Tensor:
    peaks, tokens = _highest(scores)
    random, cut = options["temperature"] > 0, (options["top_k"] > 0) | (options["top_p"] < 1)
    for kind in (False, True):
        alike = np.flatnonzero(random & (cut == kind))
        for start in range(0, len(alike), _ROWS_AT_ONCE):
            rows = alike[start : start + _ROWS_AT_ONCE]
            places = torch.from_numpy(rows).to(scores.device, non_blocking=True)
            tokens[places] = _draw(scores[places].float(), options[rows], kind)
    return torch.where(peaks.abs() < torch.inf, tokens, NO_TOKEN)


def _highest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(-1)`. Finding the best run of tokens first is several times faster, on every device."""
    run = math.gcd(scores.shape[1], 256)
    runs = scores.unflatten(1, (-1, run))
    best = runs.amax(-1).argmax(-1)
    peaks, within = runs.gather(1, best[:, None, None].expand(-1, 1, run))[:, 0].max(-1)
    return peaks, within.add_(best, alpha=run)


def _draw(scores: Tensor, options: Any, cut: bool) -> Tensor:
    key, top_k, temperature, top_p, min_p = (
        torch.tensor(options[name].tolist())[:, None].to(scores.device, non_blocking=True)
        for name in options.dtype.names
    )
    tokens = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
    if cut:
        scores, tokens = (each.flip(-1) for each in scores.sort(stable=True))
    scaled = (scores - scores.amax(-1, keepdim=True)).div_(temperature)
    dropped = scaled < min_p.log()
    if cut:
        dropped_by_rank = (top_k > 0) & (scores < scores.gather(1, (top_k - 1).clamp(min=0)))
        # Whole numbers, whose sums do not depend on how the device divides the work between rows.
        weights = scaled.exp().masked_fill_(dropped_by_rank, 0).mul_(2.0**40).long()
        mass = weights.cumsum(-1)
        dropped |= dropped_by_rank | (top_p < 1) & (mass - weights >= top_p * mass[:, -1:])
        dropped[:, 0] = False
    perturbed = scaled.add_(_noise(key, tokens)).masked_fill_(dropped, -torch.inf)
    return tokens.gather(1, perturbed.argmax(-1, keepdim=True))[:, 0]


def _noise(key: Tensor, tokens: Tensor) -> Tensor:
    bits = key + tokens * SPREAD
    for multiplier in (FIRST_MIX, SECOND_MIX):
        bits.bitwise_xor_(bits >> 31).mul_(multiplier)
    uniform = bits.float().abs_().mul_(LEAST_UNIFORM).clamp_(LEAST_UNIFORM, MOST_UNIFORM)
    return uniform.neg_().log1p_().neg_().log_().neg_()
