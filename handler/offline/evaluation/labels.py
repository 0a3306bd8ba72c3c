"""A classifier's accuracy and macro F1, or a regression's error."""

import math
from collections import Counter
from contextlib import suppress

from ...errors import BadRequest
from ...storage.progress import abridge
from .asking import Asker
from .examples import Labelled
from .scores import Scores, Shown


def score_labels(asker: Asker, rows: list[Labelled], truncate: bool) -> Scores:
    instances = {index: row.instance | {"truncate": truncate} for index, row in enumerate(rows)}
    results = [result for _, result in asker.ask(instances)]
    names, ones = list(results[0]["scores"]), [1] * len(rows)
    if len(names) == 1:
        wanted = [_number(row.label, index) for index, row in enumerate(rows)]
        values = [result["scores"][names[0]] for result in results]
        errors = [value - each for value, each in zip(values, wanted, strict=True)]
        shown = [
            Shown(row.instance["prompt"], f"{each:.3g}", f"{value:.3g}")
            for row, each, value in zip(rows, wanted, values, strict=True)
        ]
        squares = [error**2 for error in errors]
        figures = {"mse": sum(squares) / len(rows), "mae": sum(map(abs, errors)) / len(rows)}
        return Scores("mse", squares, ones, figures, shown)

    shown = [
        Shown(row.instance["prompt"], name, result["label"])
        for row, name, result in zip(rows, _expected_names(rows, names), results, strict=True)
    ]
    right = [float(each.expected == each.given) for each in shown]
    hits = Counter(each.given for each in shown if each.expected == each.given)
    mentions = Counter(name for each in shown for name in (each.expected, each.given))
    macro_f1 = sum(2 * hits[name] / count for name, count in mentions.items()) / len(mentions)
    return Scores("accuracy", right, ones, {"accuracy": sum(right) / len(rows), "macro_f1": macro_f1}, shown)


def _number(label: str | float, index: int) -> float:
    with suppress(ValueError, OverflowError):
        if math.isfinite(value := float(label)):
            return value
    raise BadRequest(
        f"the model has one output, so the label must be a number, and not {label!r}", index=index
    )


def _expected_names(rows: list[Labelled], names: list[str]) -> list[str]:
    """Labels are read alike throughout the file, since a model's names may be digits, as stars are."""
    by_name = {name.lower(): name for name in names} | {name: name for name in names}

    def named(label: str | float) -> str | None:
        return by_name.get(label) or by_name.get(label.strip().lower()) if isinstance(label, str) else None

    def indexed(label: str | float) -> str | None:
        with suppress(ValueError, OverflowError):
            if float(label) in range(len(names)):
                return names[int(float(label))]
        return None

    as_names, as_indices = ([read(row.label) for row in rows] for read in (named, indexed))
    found = min(as_names, as_indices, key=lambda each: each.count(None))
    if None in found:
        label = rows[index := found.index(None)].label
        reason = f"the model has no label {label!r}; give all as indices, or all from {abridge(names, 10)}"
        raise BadRequest(reason, index=index)
    return list(map(str, found))
