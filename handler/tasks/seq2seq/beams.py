"""Beam search for one job, a step at a time. It keeps and ends beams as transformers does."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...engine.sampling import SampledToken


@dataclass(frozen=True)
class Beam:
    choices: list[SampledToken]
    token: int
    # The sum of its tokens' log-probabilities, after the logits processors.
    score: float
    parent: int


class BeamSearch:
    def __init__(self, width: int, max_tokens: int, end_tokens: frozenset[int], config: Any) -> None:
        self.width, self.max_tokens, self.end_tokens = width, max_tokens, end_tokens
        self.length_penalty: float = 1 if config.length_penalty is None else config.length_penalty
        self.early_stopping: bool | str | None = config.early_stopping
        self.live = [Beam([], -1, 0.0, 0)]
        self._ended: list[Beam] = []

    @property
    def best(self) -> list[SampledToken]:
        return self._ended[0].choices if self._ended else []

    def advance(self, log_probabilities: Tensor, choice: Callable[[int, int], SampledToken]) -> None:
        """Take one row of scores for each live beam. The search is over when none is left.

        `choice` gives what to keep of a token that follows a row.
        """
        # Enough that `width` go on even if every beam could end here.
        keep = max(2, 1 + len(self.end_tokens)) * self.width
        values, tokens = log_probabilities.topk(min(keep, log_probabilities.shape[1]))
        totals = values.cpu() + torch.tensor([[beam.score] for beam in self.live])
        scores, places = totals.flatten().topk(min(keep, totals.numel()))
        chosen = zip(scores.tolist(), places.tolist(), tokens.cpu().flatten()[places].tolist(), strict=True)
        length, live = len(self.live[0].choices) + 1, []
        for rank, (score, place, token) in enumerate(chosen):
            if score == -math.inf:
                break
            parent = place // totals.shape[1]
            beam = Beam([*self.live[parent].choices, choice(parent, token)], token, score, parent)
            if token not in self.end_tokens and length < self.max_tokens:
                live.append(beam)
            elif rank < self.width:
                self._ended.append(beam)
        self._ended = sorted(self._ended, key=self._merit, reverse=True)[: self.width]
        self.live = live[: self.width] if live and self._can_improve(live[0]) else []

    def _merit(self, beam: Beam, length: int | None = None) -> float:
        return float(beam.score / (length or len(beam.choices)) ** self.length_penalty)

    def _can_improve(self, leader: Beam) -> bool:
        if len(self._ended) < self.width:
            return True
        if self.early_stopping is True:
            return False
        hopes_to_grow = self.early_stopping == "never" and self.length_penalty > 0
        return self._merit(leader, self.max_tokens if hopes_to_grow else None) > self._merit(self._ended[-1])
