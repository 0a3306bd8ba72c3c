"""Choosing each row's next token, with that row's own options.

The choice is the Gumbel-max trick with noise hashed from (seed, position, token). So it does not depend on a
row's company, on the device or on speculation, and rounding changes it only at a near tie.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A transformers logits processor: (input ids [1, n], scores [1, vocabulary]) to scores.
Processor = Callable[[Tensor, Tensor], Tensor]

# A nucleus nearly always lies among this many of the likeliest tokens, which spares sorting them all.
_LIKELY_NUCLEUS = 1024
_ROOM_FOR_TIES = 16
_COLDEST, _HOTTEST = 1e-5, 1e30
_ODD_MULTIPLIERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = 0
    logprobs: int | None = None
    processors: tuple[Processor, ...] = ()

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Draw(NamedTuple):
    """One row. `tokens` is all that came before, the prompt included."""

    sampling: Sampling
    tokens: list[int]
    prompt_length: int


class Choice(NamedTuple):
    """`token` is None if the logits were not finite. Log-probabilities are there if they were asked for."""

    token: int | None
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[Choice]:
    """`logits` is [draws, vocabulary], and is not changed."""
    scores = shape_scores(logits, draws)
    peaks, tokens = scores.max(-1)
    sound = peaks.isfinite() if scores is logits else peaks.isfinite() & logits.amax(-1).isfinite()
    vocabulary = logits.shape[1]
    random = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]
    limits = {row: _candidates_needed(draws[row].sampling, vocabulary) for row in random}
    for cut in (False, True):
        if rows := [row for row in random if bool(limits[row]) == cut]:
            tokens[_on(scores, rows)] = _draw(scores, rows, draws, max(limits[row] for row in rows))
    chosen = torch.where(sound, tokens, -2).tolist()
    if unsettled := [row for row, token in enumerate(chosen) if token == -1]:
        for row, token in zip(unsettled, _draw(scores, unsettled, draws, vocabulary).tolist(), strict=True):
            chosen[row] = token
    choices = [Choice(token if token >= 0 else None) for token in chosen]
    _add_logprobs(logits, draws, choices)
    return choices


def _on(like: Tensor, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def shape_scores(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Apply penalties and processors, to a copy if there are any."""
    penalized = [(row, draw) for row, draw in enumerate(draws) if draw.sampling.penalizes]
    processed = [(row, draw) for row, draw in enumerate(draws) if draw.sampling.processors]
    if not (penalized or processed):
        return logits
    scores = logits.to(torch.float32, copy=True)
    if penalized:
        columns = zip(*(_penalties(draw, row, scores.shape[1]) for row, draw in penalized), strict=True)
        places, factors, discounts = (np.concatenate(column) for column in columns)
        index, factor = _on(scores, places), _on(scores, factors, torch.float32)
        seen = scores.view(-1)[index]
        repeated = torch.where(seen < 0, seen * factor, seen / factor)
        scores.view(-1)[index] = repeated - _on(scores, discounts, torch.float32)
    for row, draw in processed:
        history = _on(scores, [draw.tokens])
        for processor in draw.sampling.processors:
            scores[row] = processor(history, scores[row : row + 1])[0]
    return scores


def _penalties(draw: Draw, row: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Repetition counts the prompt too, as in transformers. OpenAI's two count only the answer."""
    sampling, history = draw.sampling, np.array(draw.tokens, dtype=np.int64)
    seen, which = np.unique(history, return_inverse=True)
    counts = np.bincount(which[draw.prompt_length :], minlength=len(seen))
    discounts = counts * sampling.frequency_penalty + (counts > 0) * sampling.presence_penalty
    scored = seen < vocabulary
    factors = np.full(scored.sum(), sampling.repetition_penalty)
    return seen[scored] + row * vocabulary, factors, discounts[scored]


def _candidates_needed(sampling: Sampling, vocabulary: int) -> int:
    """How many of the likeliest tokens to sort. 0 means that their order does not matter."""
    if 0 < sampling.top_k < vocabulary:
        return min(vocabulary, sampling.top_k + _ROOM_FOR_TIES)
    return min(vocabulary, _LIKELY_NUCLEUS) if sampling.top_p < 1 else 0


def _draw(scores: Tensor, rows: list[int], draws: Sequence[Draw], candidates: int) -> Tensor:
    """A token for each of `rows`, or -1 where the nucleus reaches beyond the candidates."""
    vocabulary = scores.shape[1]
    options = [draws[row].sampling for row in rows]
    numbers = [(min(each.temperature, _HOTTEST), each.top_p, each.min_p) for each in options]
    temperature, top_p, min_p = _on(scores, numbers, torch.float32).split(1, dim=1)
    keys = _on(scores, [[_key(draws[row].sampling.seed, len(draws[row].tokens))] for row in rows])
    scores = (scores if len(rows) == len(scores) else scores[_on(scores, rows)]).float()
    scores = (scores - scores.amax(-1, keepdim=True)).div_(temperature)
    if not candidates:
        tokens = torch.arange(vocabulary, device=scores.device)
        return _perturbed(scores, scores < min_p.log(), keys, tokens).argmax(-1)

    top_k = _on(scores, [[each.top_k if 0 < each.top_k < vocabulary else 0] for each in options])
    likeliest, tokens = scores.topk(candidates)
    dropped = (top_k > 0) & (likeliest < likeliest.gather(1, (top_k - 1).clamp(min=0)))
    weights = likeliest.exp().masked_fill_(dropped, 0)
    mass = weights.cumsum(-1)
    wanted = top_p * torch.where(top_k > 0, mass[:, -1:], scores.exp().sum(-1, keepdim=True))
    dropped |= (top_p < 1) & (mass - weights >= wanted) | (likeliest < min_p.log())
    dropped[:, 0] = False
    chosen = tokens.gather(1, _perturbed(likeliest, dropped, keys, tokens).argmax(-1, keepdim=True))
    return (chosen if candidates == vocabulary else chosen.masked_fill_(mass[:, -1:] < wanted, -1))[:, 0]


def _key(seed: int, position: int) -> int:
    state = 0
    for number in (seed, position, 0):
        state = (state + number + 1) * _ODD_MULTIPLIERS[1] % 2**64
        state ^= state >> 31
    return state - 2**63


def _perturbed(scores: Tensor, dropped: Tensor, keys: Tensor, tokens: Tensor) -> Tensor:
    bits = keys + tokens * _ODD_MULTIPLIERS[0]
    for multiplier in _ODD_MULTIPLIERS[1:]:
        bits.bitwise_xor_(bits >> 31).mul_(multiplier)
    # Floats are finest near zero, where the rare large values of the noise come from.
    uniform = bits.float().abs_().mul_(2.0**-63).clamp_(2.0**-63, 1 - 2.0**-24)
    return (scores - uniform.neg_().log1p_().neg_().log_()).masked_fill_(dropped, -torch.inf)


def _add_logprobs(logits: Tensor, draws: Sequence[Draw], choices: list[Choice]) -> None:
    counts = {
        row: draw.sampling.logprobs
        for row, draw in enumerate(draws)
        if draw.sampling.logprobs is not None and choices[row].token is not None
    }
    if not counts:
        return
    logprobs = logits[_on(logits, list(counts))].float().log_softmax(-1).clamp_(min=torch.finfo().min)
    own = logprobs.gather(1, _on(logits, [[choices[row].token] for row in counts]))[:, 0].tolist()
    values, tokens = (each.tolist() for each in logprobs.topk(min(max(counts.values()), logits.shape[1])))
    for index, (row, count) in enumerate(counts.items()):
        top = list(zip(tokens[index][:count], values[index][:count], strict=True))
        choices[row] = Choice(choices[row].token, own[index], top)
