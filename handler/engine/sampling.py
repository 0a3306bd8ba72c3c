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

from ..kernels.sampling import FIRST_MIX, NO_TOKEN, ROW_OPTIONS
from ..kernels.token_picker import token_picker

# A transformers logits processor: (input ids [1, n], scores [1, vocabulary]) to scores.
Processor = Callable[[Tensor, Tensor], Tensor]

_COLDEST, _HOTTEST = 1e-5, 1e30
_NOT_FINITE = NO_TOKEN - 1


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
    if len(logits) != len(draws):
        raise ValueError(f"{len(logits)} rows of logits cannot serve {len(draws)} draws")
    logits = _within_vocabularies(logits, draws)
    scores = shape_scores(logits, draws)
    options = np.array([_row_options(draw, scores.shape[1]) for draw in draws], ROW_OPTIONS)
    greedy = not options["temperature"].any()
    tokens = token_picker(scores.device, scores.shape[1], scores.dtype, greedy)(scores, options)
    shaped = scores is not logits
    if shaped:
        tokens = torch.where(logits.amax(-1).abs() < torch.inf, tokens, _NOT_FINITE)

    def finish() -> list[SampledToken]:
        choices = [
            SampledToken(token) if token >= 0 else SampledToken(None, ruled_out=shaped and token == NO_TOKEN)
            for token in tokens.tolist()
        ]
        _add_logprobs(logits, draws, choices)
        return choices

    return finish


def warm_up(device: torch.device, vocabulary: int, dtype: torch.dtype) -> None:
    """Compile and choose the kernels for logits of this kind, so that no request waits for that."""
    logits = torch.zeros(1, vocabulary, dtype=dtype, device=device)
    for temperature in (0, 1):
        # A penalty turns the scores into float32.
        for penalty in (0, 1):
            sample(logits, [Draw(SamplingParams(temperature, presence_penalty=penalty), [0], 0)])


def _row_options(draw: Draw, vocabulary: int) -> tuple[int, int, float, float, float]:
    options = draw.sampling
    if options.temperature < _COLDEST:
        return 0, 0, 0, 1, 0
    key = 0
    for number in (options.seed, len(draw.tokens), 0):
        key = (key + number + 1) * FIRST_MIX % 2**64
        key ^= key >> 31
    top_k = options.top_k if 0 < options.top_k < vocabulary else 0
    min_p = min(1, max(0, options.min_p))
    return key - 2**63, top_k, min(options.temperature, _HOTTEST), options.top_p, min_p


def _within_vocabularies(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    width = logits.shape[1]
    sizes = [[draw.sampling.vocabulary or width] for draw in draws]
    if min(sizes) >= [width]:
        return logits
    return logits.masked_fill(torch.arange(width, device=logits.device) >= _on(logits, sizes), -torch.inf)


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
