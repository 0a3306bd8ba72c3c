"""Asks a served archive, and compares what it says with the task's reference."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from ..descriptions import reference_class
from ..errors import MarulaError, UsageError
from ..messages import Json
from ..settings import BASE_MODEL
from ..tasks.base import ModelSpec
from .references.base import Reference
from .report import Check
from .trial import TrialServer

# By how much the drift must grow without the adapter to prove it applied, or shrink to prove it lost.
_APPLIED_FACTOR, _LOST_FACTOR = 1.25, 2
# Below this, drifts differ by rounding alone.
_DRIFT_FLOOR = 1e-5


@dataclass(frozen=True)
class Files:
    """A model's files, with those of the adapter that is applied to it."""

    spec: ModelSpec
    adapter: Path | None


@dataclass(frozen=True)
class Asked:
    """What one adapter, or the base, answered."""

    subject: str
    reference: Reference
    instances: list[Json]
    predictions: list[Json]


def ask(trial: TrialServer, name: str, source: Files, packed: Files, given: list[Json]) -> Asked | Check:
    subject, kind = f"answers of {name}", reference_class(trial.served["task"])
    reference: Reference = kind(source.spec, source.adapter, trial.served)

    def predict(instances: list[Json]) -> list[Json]:
        return trial.predict([instance | {"adapter": name} for instance in instances])

    if unknown := [field for instance in given for field in instance if field not in reference.fields]:
        raise UsageError(f"verify cannot compare the field {unknown[0]!r}; use {', '.join(reference.fields)}")
    try:
        with _library_errors():
            chosen = given or [*reference.samples(), *reference.further_samples(predict)]
            instances = list(map(reference.complete, chosen))
    except MarulaError as error:
        return Check("failed", subject, str(error))
    try:
        predictions = predict(instances)
        with _library_errors():
            ours, theirs = (
                kind(packed.spec, packed.adapter, trial.served).conventions(),
                reference.conventions(),
            )
            fault = _difference(ours, theirs) or reference.probe(predict)
    except MarulaError as error:
        # A base cannot answer alone if it has no head, or if an adapter had to be merged into it.
        by_design = name == BASE_MODEL and packed.spec.adapters and "instances[0].adapter:" in str(error)
        return Check("note" if by_design else "failed", subject, str(error))
    return Check("failed", subject, fault) if fault else Asked(subject, reference, instances, predictions)


def _difference(packed: Json, source: Json) -> str | None:
    for name in packed | source:
        if (ours := packed.get(name)) != (theirs := source.get(name)):
            return f"its {name}: {ours!r:.200}, where the source has {theirs!r:.200}"
    return None


def judge(asked: Asked, mode: str | None, tolerance: float | None) -> Check:
    """`mode` is the quantization that was served."""
    reference = asked.reference
    try:
        with _library_errors():
            comparisons = list(map(reference.compare, asked.instances, asked.predictions))
            without = None
            if reference.adapter and reference.drop_adapter():
                without = list(map(reference.compare, asked.instances, asked.predictions))
    except MarulaError as error:
        return Check("failed", asked.subject, str(error))
    for number, comparison in enumerate(comparisons, 1):
        if comparison.fault or not math.isfinite(comparison.drift):
            fault = comparison.fault or "its answer is one that the source cannot give"
            return Check("failed", asked.subject, f"prompt {number}: {fault}")
    labels = [label for label in (reference.served["precision"], mode) if label]
    if tolerance is None:
        tolerance = max(map(reference.tolerance, labels))
    drift = max(each.drift for each in comparisons)
    agreement = sum(each.agreeing for each in comparisons) / sum(each.choices for each in comparisons)
    figures = {"prompts": len(comparisons), "agreement": agreement, "drift": drift, "tolerance": tolerance}
    detail = (
        f"{len(comparisons)} prompts, {agreement:.1%} agreement, drift {drift:.2g} {reference.unit} "
        f"(tolerance for {' '.join(labels)}: {tolerance:g})"
    )
    faults, doubts = [], list(reference.doubts)
    if without is not None:
        # A mild adapter changes less than the tolerance, so the base must explain the answers worse.
        near, far = (fmean(each.drift for each in run) + _DRIFT_FLOOR for run in (comparisons, without))
        if near > _LOST_FACTOR * far:
            faults.append("it answers more as the source does without the adapter")
        elif far < _APPLIED_FACTOR * near and drift <= tolerance:
            doubts.append("nothing shows that the adapter is applied: without it, the source answers alike")
    if faults or drift > tolerance:
        return Check("failed", asked.subject, "; ".join([detail, *faults, *doubts]), figures)
    return Check("unchecked" if doubts else "ok", asked.subject, "; ".join([detail, *doubts]), figures)


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except MarulaError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise MarulaError(f"the reference cannot run the source: {type(error).__name__}: {reason}") from error
