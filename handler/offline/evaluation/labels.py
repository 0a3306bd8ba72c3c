"""A classifier's accuracy and macro F1, or a regression's error."""

import math
from collections import Counter
from contextlib import suppress

from ...errors import BadRequest
from ...storage.progress import abridge
from .examples import Labelled
from .scores import Ask, Scores, Shown


def score_labels(ask: Ask, rows: list[Labelled]) -> Scores:
    results = [result for _, result in ask({index: row.instance for index, row in enumerate(rows)})]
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
        Shown(row.instance["prompt"], _name(row.label, names, index), result["label"])
        for index, (row, result) in enumerate(zip(rows, results, strict=True))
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


def _name(label: str | float, names: list[str], index: int) -> str:
    """A string is a label's name if the model has it, and else an index, as a number is."""
    if label in names:
        return str(label)
    if isinstance(label, str) and (
        alike := [each for each in names if each.lower() == label.strip().lower()]
    ):
        return alike[0]
    with suppress(ValueError, OverflowError):
        if float(label) in range(len(names)):
            return names[int(float(label))]
    reason = f"the model has no label {label!r}; give its index, or one of {abridge(names, 10)}"
    raise BadRequest(reason, index=index)
