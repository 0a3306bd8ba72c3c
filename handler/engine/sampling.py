"""Choosing each row's next token, with that row's own options.

The choice is the Gumbel-max trick with noise hashed from (seed, position, token). So it does not depend on a
row's company, on the device or on speculation, and rounding changes it only at a near tie.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# A transformers logits processor: (input ids [1, n], scores [1, vocabulary]) to scores.
Processor = Callable[[Tensor, Tensor], Tensor]

# A nucleus nearly always lies among this many of the likeliest tokens, which spares sorting them all.
_LIKELY_NUCLEUS = 1024
_ROOM_FOR_TIES = 16
_UNSETTLED, _NOT_FINITE, _RULED_OUT = -1, -2, -3
_COLDEST, _HOTTEST = 1e-5, 1e30
_ODD_MULTIPLIERS = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


@dataclass(frozen=True)
class SamplingParams:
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
    # The tokens that this row's head has. Logits are wider beside an adapter that adds some.
    vocabulary: int | None = None
    # Added to these tokens' logits, before the penalties.
    logit_bias: Mapping[int, float] = field(default_factory=dict, hash=False)
    # `stop_tokens` are banned until the answer has `min_tokens`.
    min_tokens: int = 0
    stop_tokens: Collection[int] = field(default=(), hash=False)

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class Draw(NamedTuple):
    """One row. `tokens` is all that came before, the prompt included."""

    sampling: SamplingParams
    tokens: list[int]
    prompt_length: int

    @property
    def biases(self) -> Mapping[int, float]:
        """What is added to the logits of single tokens at this position."""
        options = self.sampling
        if len(self.tokens) - self.prompt_length >= options.min_tokens:
            return options.logit_bias
        return {**options.logit_bias, **dict.fromkeys(options.stop_tokens, -math.inf)}


class SampledToken(NamedTuple):
    """`token` is None if the logits were not finite, or if every token was `ruled_out`."""

    token: int | None
    logprob: float | None = None
    top: Sequence[tuple[int, float]] = ()
    ruled_out: bool = False


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[SampledToken]:
    """`logits` is [draws, vocabulary], and is not changed."""
    return start_sampling(logits, draws)()


def start_sampling(logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[SampledToken]]:
    """Queue the device's work. The function that this returns waits for it."""
    logits = _within_vocabularies(logits, draws)
    scores = shape_scores(logits, draws)
    peaks, tokens = _highest(scores)
    vocabulary = logits.shape[1]
    random = [row for row, draw in enumerate(draws) if draw.sampling.temperature >= _COLDEST]
    limits = {row: _candidates_needed(draws[row].sampling, vocabulary) for row in random}
    for cut in (False, True):
        if rows := [row for row in random if bool(limits[row]) == cut]:
            tokens[_on(scores, rows)] = _draw(scores, rows, draws, max(limits[row] for row in rows))
    if scores is not logits:
        tokens = torch.where(peaks.abs() < torch.inf, tokens, _RULED_OUT)
        peaks = logits.amax(-1)
    tokens = torch.where(peaks.abs() < torch.inf, tokens, _NOT_FINITE)

    def finish() -> list[SampledToken]:
        chosen = tokens.tolist()
        if rows := [row for row, token in enumerate(chosen) if token == _UNSETTLED]:
            for row, token in zip(rows, _draw(scores, rows, draws, vocabulary).tolist(), strict=True):
                chosen[row] = token
        choices = [
            SampledToken(token) if token >= 0 else SampledToken(None, ruled_out=token == _RULED_OUT)
            for token in chosen
        ]
        _add_logprobs(logits, draws, choices)
        return choices

    return finish


def _within_vocabularies(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    width = logits.shape[1]
    sizes = [[draw.sampling.vocabulary or width] for draw in draws]
    if min(sizes) >= [width]:
        return logits
    return logits.masked_fill(torch.arange(width, device=logits.device) >= _on(logits, sizes), -torch.inf)


def _highest(scores: Tensor) -> tuple[Tensor, Tensor]:
    """`scores.max(-1)`. Finding the best run of tokens first is several times faster, on every device."""
    run = math.gcd(scores.shape[1], 256)
    runs = scores.unflatten(1, (-1, run))
    best = runs.amax(-1).argmax(-1)
    peaks, within = runs.gather(1, best[:, None, None].expand(-1, 1, run))[:, 0].max(-1)
    return peaks, within.add_(best, alpha=run)


def _on(like: Tensor, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(like.device, non_blocking=True)


def shape_scores(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    """Apply biases, penalties and processors, to a copy if there are any."""
    biased = [(row, biases) for row, draw in enumerate(draws) if (biases := draw.biases)]
    penalized = [(row, draw) for row, draw in enumerate(draws) if draw.sampling.penalizes]
    processed = [(row, draw) for row, draw in enumerate(draws) if draw.sampling.processors]
    if not (biased or penalized or processed):
        return logits
    scores = logits.to(torch.float32, copy=True)
    if biased:
        _add_biases(scores, biased)
    if penalized:
        _penalize(scores, penalized)
    for row, draw in processed:
        history, own = _on(scores, [draw.tokens]), scores[row : row + 1, : draw.sampling.vocabulary]
        for processor in draw.sampling.processors:
            own.copy_(processor(history, own))
    return scores


def _add_biases(scores: Tensor, rows: list[tuple[int, Mapping[int, float]]]) -> None:
    width = scores.shape[1]
    tokens = np.fromiter(chain.from_iterable(biases for _, biases in rows), np.int64)
    sizes = np.fromiter(chain.from_iterable(biases.values() for _, biases in rows), np.float32)
    places = tokens + np.repeat([row * width for row, _ in rows], [len(biases) for _, biases in rows])
    # A model's files may name a stop token that its head does not have.
    inside = (tokens >= 0) & (tokens < width)
    scores.view(-1).index_add_(0, _on(scores, places[inside]), _on(scores, sizes[inside], torch.float32))


def _penalize(scores: Tensor, rows: list[tuple[int, Draw]]) -> None:
    """Repetition counts the prompt too, as in transformers. OpenAI's two count only the answer."""
    flat, vocabulary = scores.view(-1), scores.shape[1]

    def occurrences(name: str, neutral: float, with_prompt: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """If any row has this penalty: the place of each token that it counts, and the penalty there."""
        if active := [(row, draw) for row, draw in rows if getattr(draw.sampling, name) != neutral]:
            counted = [
                draw.tokens if with_prompt else draw.tokens[draw.prompt_length :] for _, draw in active
            ]
            tokens = np.fromiter(chain.from_iterable(counted), np.int64)
            owners = [(row * vocabulary, getattr(draw.sampling, name)) for row, draw in active]
            starts, sizes = np.repeat(owners, [len(each) for each in counted], axis=0)[tokens < vocabulary].T
            yield _on(scores, starts + tokens[tokens < vocabulary]), _on(scores, sizes, torch.float32)

    # A token that occurs twice is written twice with the same value, except by index_add_.
    for places, factors in occurrences("repetition_penalty", 1, with_prompt=True):
        seen = flat[places]
        flat[places] = torch.where(seen < 0, seen * factors, seen / factors)
    for places, sizes in occurrences("presence_penalty", 0, with_prompt=False):
        flat[places] -= sizes
    for places, sizes in occurrences("frequency_penalty", 0, with_prompt=False):
        flat.index_add_(0, places, sizes, alpha=-1)


def _candidates_needed(sampling: SamplingParams, vocabulary: int) -> int:
    """How many of the likeliest tokens to sort. 0 means that their order does not matter."""
    if 0 < sampling.top_k < vocabulary:
        return min(vocabulary, sampling.top_k + _ROOM_FOR_TIES)
    return min(vocabulary, _LIKELY_NUCLEUS) if sampling.top_p < 1 else 0


def _draw(scores: Tensor, rows: list[int], draws: Sequence[Draw], candidates: int) -> Tensor:
    """A token for each of `rows`, or _UNSETTLED where the nucleus reaches beyond the candidates."""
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
    return (chosen if candidates == vocabulary else chosen.masked_fill_(mass[:, -1:] < wanted, _UNSETTLED))[
        :, 0
    ]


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


def _add_logprobs(logits: Tensor, draws: Sequence[Draw], choices: list[SampledToken]) -> None:
    counts = {
        row: draw.sampling.logprobs
        for row, draw in enumerate(draws)
        if draw.sampling.logprobs is not None and choices[row].token is not None
    }
    if not counts:
        return
    tokens = [choices[row].token or 0 for row in counts]
    scored = token_logprobs(logits[_on(logits, list(counts))], tokens, max(counts.values()))
    for (row, count), each in zip(counts.items(), scored, strict=True):
        choices[row] = each._replace(top=each.top[:count])


def token_logprobs(logits: Tensor, tokens: Sequence[int], top_count: int) -> list[SampledToken]:
    """Each row's log probability of its token, with its `top_count` likeliest tokens."""
    logprobs = logits.float().log_softmax(-1).clamp_(min=torch.finfo().min)
    own = logprobs.gather(1, _on(logits, tokens)[:, None])[:, 0].tolist()
    values, likeliest = (each.tolist() for each in logprobs.topk(min(top_count, logits.shape[1])))
    return [
        SampledToken(None)
        if math.isnan(own[row])
        else SampledToken(token, own[row], list(zip(likeliest[row], values[row], strict=True)))
        for row, token in enumerate(tokens)
    ]
