"""How one candidate did on each row, and whether two candidates truly differ."""

import math
from dataclasses import dataclass
from statistics import NormalDist, stdev
from typing import NamedTuple

from ...messages import Json

_Z = NormalDist().inv_cdf(0.975)
# Student's quantile for one and two degrees of freedom, where the series below is too far off.
_FEW_DEGREES = {1: 12.706, 2: 4.303}


class Shown(NamedTuple):
    prompt: str
    expected: str
    given: str


@dataclass(frozen=True)
class Scores:
    """The figure named `metric` is the sum of `totals` over the sum of `counts`. Each has one entry a row."""

    metric: str
    totals: list[float]
    counts: list[int]
    figures: Json
    answers: list[Shown]

    @property
    def value(self) -> float:
        return sum(self.totals) / sum(self.counts)

    @property
    def badness(self) -> float:
        return -self.value if self.metric == "accuracy" else self.value

    def interval_against(self, other: "Scores") -> tuple[float, float] | None:
        """The paired 95% interval of this value less the other's. One row gives none.

        Rows are what is sampled: the tokens of one answer are far from independent.
        """
        rows = len(self.totals)
        if rows < 2:
            return None
        apart = [ours - theirs for ours, theirs in zip(self._influences(), other._influences(), strict=True)]
        margin, middle = _student(rows - 1) * stdev(apart) * math.sqrt(rows), self.value - other.value
        return middle - margin, middle + margin

    def _influences(self) -> list[float]:
        """How far each row pulls the ratio: the delta method."""
        value, size = self.value, sum(self.counts)
        return [(total - value * count) / size for total, count in zip(self.totals, self.counts, strict=True)]


def _student(degrees: int) -> float:
    """The 97.5% quantile, by the Cornish-Fisher series."""
    terms = [_Z, (_Z**3 + _Z) / 4, (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / 96]
    terms.append((3 * _Z**7 + 19 * _Z**5 + 17 * _Z**3 - 15 * _Z) / 384)
    return _FEW_DEGREES.get(degrees) or sum(term / degrees**power for power, term in enumerate(terms))
