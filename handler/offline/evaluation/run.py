"""Scores every candidate on the Runtime that would serve it, and ranks them."""

import gc
import logging
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ...descriptions import TEXT_CLASSIFICATION
from ...errors import BadRequest, ModelError, UsageError
from ...messages import Json
from ...runtime import Runtime
from ...settings import BASE_MODEL, Settings
from ...tasks.text_generation import TextGeneration
from .asking import Asker
from .candidates import Candidate, loads
from .examples import Examples
from .labels import score_labels
from .scores import Scores
from .text import score_text

log = logging.getLogger(__name__)

# The same model in other company differs by about this much.
_ROUNDING = 1e-5


@dataclass(frozen=True)
class Ranking:
    # The best is first.
    ranked: list[tuple[Candidate, Scores]]
    baseline: tuple[Candidate, Scores] | None

    @property
    def best(self) -> Candidate:
        return self.ranked[0][0]

    @property
    def worse_than_baseline(self) -> bool:
        return self.baseline is not None and self.ranked[0][1].badness > self.baseline[1].badness + _ROUNDING

    def describe(self) -> Json:
        report = {
            "metric": self.ranked[0][1].metric,
            "rows": len(self.ranked[0][1].totals),
            "candidates": [self._entry(*each) for each in self.ranked],
            "best": self.best.name,
        }
        if self.baseline:
            report |= {"baseline": self._entry(*self.baseline), "passed": not self.worse_than_baseline}
        return report

    def _entry(self, candidate: Candidate, scores: Scores) -> Json:
        best = self.ranked[0][1]
        interval = scores.interval_against(best)
        return {
            "name": candidate.name,
            "model": candidate.uri,
            "step": candidate.step,
            **scores.figures,
            "difference": scores.value - best.value,
            "interval": interval,
            "tie": interval is None or interval[0] - _ROUNDING <= 0 <= interval[1] + _ROUNDING,
        }


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    # Whether the greedy answers are wanted for reading, and not only for their exact match.
    whole_answers: bool = False
    # Whether a classifier may cut a text that is too long.
    truncate: bool = False

    def rank(self, candidates: list[Candidate], baseline: Candidate | None = None) -> Ranking:
        wanted = {each.identity: each for each in (*candidates, *filter(None, [baseline]))}
        scored = self._score_all(list(wanted.values()))
        metrics = {scores.metric for key, scores in scored.items() if not wanted[key].optional}
        if not any(each.identity in scored and not each.optional for each in candidates):
            raise ModelError("no checkpoint can be scored; the warnings above say why")
        if len(metrics) > 1:
            raise UsageError("the models do different tasks, so they cannot be ranked together")
        # An adapter may have given its base another task.
        scored = {key: scores for key, scores in scored.items() if scores.metric in metrics}
        pairs = [(each, scored[each.identity]) for each in candidates if each.identity in scored]
        ranked = sorted(pairs, key=lambda pair: (pair[1].badness, -pair[1].figures.get("macro_f1", 0)))
        return Ranking(ranked, (baseline, scored[baseline.identity]) if baseline else None)

    def _score_all(self, candidates: list[Candidate]) -> dict[str, Scores]:
        """A run that diverged has broken checkpoints, and the others are still worth ranking."""
        scored: dict[str, Scores] = {}
        pending = list(loads(candidates))
        while pending:
            settings, group = pending.pop(0)
            try:
                scored |= self._score_load(settings, group)
            except ModelError as error:
                first, *others = group.values()
                if others:
                    # Each loads alone, to show which is at fault.
                    pending[:0] = [load for each in group.values() for load in loads([each])]
                elif not (first.optional or first.in_run):
                    raise
                else:
                    log.warning("%s is left out: %s", first.name, error)
            gc.collect()
        return scored

    def _score_load(self, settings: Settings, group: dict[str, Candidate]) -> dict[str, Scores]:
        scored = {}
        with closing(Runtime(settings)) as runtime:
            for adapter, candidate in group.items():
                log.info("Scoring %s", candidate.name)
                try:
                    scored[candidate.identity] = self._score(Asker(runtime, adapter))
                except UsageError as error:
                    if not candidate.optional:
                        raise UsageError(f"{candidate.name}: {error}") from None
                    log.warning("%s is left out: %s", candidate.name, error)
        return scored

    def _score(self, asker: Asker) -> Scores:
        task, served = asker.runtime.task, asker.runtime.describe()
        rows: list[Any] = []
        try:
            if served["task"] == TEXT_CLASSIFICATION.name:
                return score_labels(asker, rows := self.examples.labelled(), self.truncate)
            if isinstance(task, TextGeneration):
                tokenizer = task.tokenizer_of(None if asker.adapter == BASE_MODEL else asker.adapter)
                rows = self.examples.answers()
                return score_text(asker, rows, tokenizer, served["context_length"], self.whole_answers)
        except BadRequest as error:
            if error.index is None or error.field == "adapter":
                raise UsageError(error.reason) from None
            raise self.examples.fault(rows[error.index].line, error.reason) from None
        raise UsageError(f"eval scores text-generation and text-classification, and this is {served['task']}")
