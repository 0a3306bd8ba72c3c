"""Scores every candidate on the Runtime that would serve it, and ranks them."""

import gc
import itertools
import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from ...errors import BadRequest, UsageError
from ...messages import Json
from ...runtime import Runtime
from ...tasks.adapter_files import adapter_tokenizer
from ...tasks.base import ModelSpec
from ...tasks.loading import load_tokenizer
from .candidates import Candidate, loads
from .examples import Examples
from .labels import score_labels
from .scores import Scores
from .text import score_text

log = logging.getLogger(__name__)

# Results are reduced after each request, so memory does not grow with the file.
_INSTANCES_A_REQUEST = 1024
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


def evaluate(candidates: list[Candidate], examples: Examples, baseline: Candidate | None = None) -> Ranking:
    wanted = {each.identity: each for each in (*candidates, *filter(None, [baseline]))}
    scored: dict[str, Scores] = {}
    for settings, group in loads(list(wanted.values())):
        with closing(Runtime(settings)) as runtime:
            for adapter, candidate in group.items():
                log.info("Scoring %s", candidate.name)
                try:
                    scored[candidate.identity] = _score(runtime, adapter, candidate, examples)
                except UsageError as error:
                    if not candidate.optional:
                        raise UsageError(f"{candidate.name}: {error}") from None
                    log.warning("%s is left out: %s", candidate.name, error)
        del runtime
        gc.collect()
    if len({each.metric for each in scored.values()}) > 1:
        raise UsageError("the models do different tasks, so they cannot be ranked together")
    pairs = [(each, scored[each.identity]) for each in candidates if each.identity in scored]
    ranked = sorted(pairs, key=lambda pair: (pair[1].badness, -pair[1].figures.get("macro_f1", 0)))
    return Ranking(ranked, (baseline, scored[baseline.identity]) if baseline else None)


def _score(runtime: Runtime, adapter: str, candidate: Candidate, examples: Examples) -> Scores:
    served, ask = runtime.describe(), partial(_ask, runtime, adapter)
    rows: list[Any] = []
    try:
        if served["output"] == "label" and not served["media"]:
            return score_labels(ask, rows := examples.labelled())
        if "echo" in served["options"]:
            tokenizer = _tokenizer_of(candidate, runtime)
            return score_text(ask, rows := examples.answers(), tokenizer, served["context_length"])
    except BadRequest as error:
        if error.index is None or error.field == "adapter":
            raise UsageError(error.reason) from None
        raise examples.fault(rows[error.index].line, error.reason) from None
    raise UsageError(f"eval scores text-generation and text-classification, and this is {served['task']}")


def _ask(runtime: Runtime, adapter: str, instances: dict[int, Json]) -> Iterator[tuple[int, Json]]:
    remaining = iter(instances)
    while indices := list(itertools.islice(remaining, _INSTANCES_A_REQUEST)):
        try:
            results = runtime.predict([instances[index] | {"adapter": adapter} for index in indices])
        except BadRequest as error:
            raise BadRequest(error.reason, error.field, indices[error.index or 0]) from None
        yield from zip(indices, results, strict=True)


def _tokenizer_of(candidate: Candidate, runtime: Runtime) -> Any:
    settings = candidate.settings
    fetch = settings.fetcher().model
    spec = ModelSpec(fetch(str(settings.model)), settings, runtime.device, runtime.dtype, {})
    base = load_tokenizer(spec.folder, spec)
    return adapter_tokenizer(fetch(settings.adapter), base, spec) if settings.adapter else base
