"""Asks a served archive, and compares what it says with the task's reference."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..descriptions import reference_class
from ..errors import MarulaError, UsageError
from ..messages import Json
from ..settings import BASE_MODEL
from ..tasks.base import ModelSpec
from .references.base import Reference
from .report import Check
from .trial import Trial


@dataclass(frozen=True)
class Asked:
    """What one adapter, or the base, answered."""

    subject: str
    reference: Reference
    instances: list[Json]
    predictions: list[Json]


def ask(trial: Trial, spec: ModelSpec, name: str, given: list[Json]) -> Asked | Check:
    subject = f"answers of {name}"
    reference: Reference = reference_class(trial.served["task"])(spec, spec.adapters.get(name), trial.served)
    if unknown := [field for instance in given for field in instance if field not in reference.fields]:
        raise UsageError(f"verify cannot compare the field {unknown[0]!r}; use {', '.join(reference.fields)}")
    try:
        with _library_errors():
            instances = [reference.complete(instance) for instance in given or reference.samples()]
    except MarulaError as error:
        return Check("failed", subject, str(error))
    try:
        predictions = trial.predict([instance | {"adapter": name} for instance in instances])
    except MarulaError as error:
        # A base cannot answer alone if it has no head, or if an adapter had to be merged into it.
        by_design = name == BASE_MODEL and spec.adapters and "instances[0].adapter:" in str(error)
        return Check("note" if by_design else "failed", subject, str(error))
    return Asked(subject, reference, instances, predictions)


def judge(asked: Asked, mode: str | None, tolerance: float | None) -> Check:
    """`mode` is the quantization that was served."""
    reference = asked.reference
    try:
        with _library_errors():
            comparisons = list(map(reference.compare, asked.instances, asked.predictions))
    except MarulaError as error:
        return Check("failed", asked.subject, str(error))
    for number, comparison in enumerate(comparisons, 1):
        if comparison.fault or not math.isfinite(comparison.drift):
            fault = comparison.fault or "its answer is one that the source cannot give"
            return Check("failed", asked.subject, f"prompt {number}: {fault}")
    labels = [label for label in (reference.served["precision"], mode) if label]
    if tolerance is None:
        widest = max(reference.tolerances.values())
        tolerance = max(reference.tolerances.get(label, widest) for label in labels)
    drift = max(each.drift for each in comparisons)
    agreement = sum(each.agreeing for each in comparisons) / sum(each.choices for each in comparisons)
    return Check(
        "ok" if drift <= tolerance else "failed",
        asked.subject,
        f"{len(comparisons)} prompts, {agreement:.1%} agreement, drift {drift:.2g} {reference.unit} "
        f"(tolerance for {' '.join(labels)}: {tolerance:g})",
        {"prompts": len(comparisons), "agreement": agreement, "drift": drift, "tolerance": tolerance},
    )


@contextmanager
def _library_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise MarulaError(f"the reference cannot run the source: {type(error).__name__}: {reason}") from error
