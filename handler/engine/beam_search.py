"""Beam search for one sequence, a step at a time. It keeps and ends beams as transformers does."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .sampling import Draw, SampledToken, SamplingParams, shape_scores, token_logprobs


@dataclass(frozen=True)
class Beam:
    # With the prompt.
    tokens: list[int]
    answer: list[SampledToken]
    # The sum of its tokens' log-probabilities, after the logits processors.
    score: float


class BeamSearch:
    def __init__(
        self,
        prompt: list[int],
        width: int,
        max_tokens: int,
        end_tokens: frozenset[int],
        sampling: SamplingParams,
        config: Any,
    ) -> None:
        self.width, self._max_tokens, self._end_tokens = width, max_tokens, end_tokens
        self._sampling, self._prompt_length, self._config = sampling, len(prompt), config
        self._length_penalty: float = 1 if config.length_penalty is None else config.length_penalty
        self.live = [Beam(list(prompt), [], 0.0)]
        # For each live beam, the one of the last step that it continues.
        self.parents = [0]
        self._ended: list[Beam] = []

    def advance(self, logits: Tensor) -> list[SampledToken]:
        """Take a row for each live beam. No token is certain until the search ends, so all come then."""
        own = logits[:, : self._sampling.vocabulary].float().log_softmax(-1)
        if own[:, 0].isnan().any():
            return [SampledToken(None)]
        scores = shape_scores(
            own, [Draw(self._sampling, beam.tokens, self._prompt_length) for beam in self.live]
        )
        self._extend(scores.log_softmax(-1) if self._config.renormalize_logits else scores, own)
        if self.live:
            return []
        return self._ended[0].answer if self._ended else [SampledToken(None)]

    def _extend(self, scores: Tensor, logprobs: Tensor) -> None:
        # Enough that `width` go on even if every beam could end here.
        keep = max(2, 1 + len(self._end_tokens)) * self.width
        values, tokens = scores.topk(min(keep, scores.shape[1]))
        totals = values.cpu() + torch.tensor([[beam.score] for beam in self.live])
        best, places = totals.flatten().topk(min(keep, totals.numel()))
        candidates = zip(best.tolist(), places.tolist(), tokens.cpu().flatten()[places].tolist(), strict=True)
        length, live, parents = len(self.live[0].answer) + 1, [], []
        for rank, (score, place, token) in enumerate(candidates):
            if score == -math.inf:
                break
            row = place // totals.shape[1]
            parent, sampled = self.live[row], SampledToken(token)
            if self._sampling.logprobs is not None:
                [sampled] = token_logprobs(logprobs[row : row + 1], [token], self._sampling.logprobs)
            beam = Beam([*parent.tokens, token], [*parent.answer, sampled], score)
            if token not in self._end_tokens and length < self._max_tokens:
                live.append(beam)
                parents.append(row)
            elif rank < self.width:
                self._ended.append(beam)
        self._ended = sorted(self._ended, key=self._merit, reverse=True)[: self.width]
        self.live = live[: self.width] if live and self._can_improve(live[0]) else []
        self.parents = parents[: len(self.live)]

    def _merit(self, beam: Beam, length: int | None = None) -> float:
        return float(beam.score / (length or len(beam.answer)) ** self._length_penalty)

    def _can_improve(self, leader: Beam) -> bool:
        if len(self._ended) < self.width:
            return True
        if self._config.early_stopping is True:
            return False
        hopes_to_grow = self._config.early_stopping == "never" and self._length_penalty > 0
        return self._merit(leader, self._max_tokens if hopes_to_grow else None) > self._merit(self._ended[-1])
