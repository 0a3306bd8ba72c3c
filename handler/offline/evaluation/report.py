"""A ranking as a table of text, and as one page of HTML."""

import math
from collections.abc import Iterable
from html import escape

from ...messages import Json
from .run import Ranking

_FIGURES = ("loss", "exact_match", "accuracy", "macro_f1", "mse", "mae")
_MOST_ANSWERS, _MOST_LABELS = 200, 12
_WIDTH, _HEIGHT, _MARGIN = 720, 260, 60
_STYLE = (
    "body{font:15px system-ui;max-width:70em;margin:2em auto;padding:0 1em}table{border-collapse:collapse}"
    "td,th{border:1px solid #ccc;padding:.3em .6em;text-align:left;vertical-align:top;white-space:pre-wrap}"
    "td{overflow-wrap:anywhere;min-width:3em}svg{max-width:100%}text{font-size:12px;text-anchor:middle}"
)


def _cells(report: Json) -> list[list[str]]:
    entries = [*report["candidates"], *filter(None, [report.get("baseline")])]
    figures = [name for name in _FIGURES if entries[0].get(name) is not None]
    rows = [["name", *(name.replace("_", " ") for name in figures), "against the best (95%)", ""]]
    for entry in entries:
        against = f"{entry['difference']:+.4f}"
        if entry["interval"]:
            against += " ({:+.4f} to {:+.4f})".format(*entry["interval"])
        verdict = ["", "best"] if entry is entries[0] else [against, "tie" if entry["tie"] else ""]
        rows.append([entry["name"], *(f"{entry[name]:.4f}" for name in figures), *verdict])
    return rows


def table(report: Json) -> str:
    rows = _cells(report)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def page(ranking: Ranking) -> str:
    report = ranking.describe()
    parts = [
        f"<h1>{escape(report['best'])} is the best on {report['rows']} rows</h1>",
        _table(_cells(report)),
    ]
    parts += [_curve(report), _changed_answers(ranking)]
    head = '<!doctype html><html lang="en"><meta charset="utf-8"><title>marula eval</title>'
    return "\n".join([head, f"<style>{_STYLE}</style>", *parts, "</html>\n"])


def _table(rows: Iterable[Iterable[str]]) -> str:
    lines = [
        "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for number, row in enumerate(rows)
        for tag in ["td" if number else "th"]
    ]
    return "\n".join(["<table>", *lines, "</table>"])


def _curve(report: Json) -> str:
    metric = report["metric"]
    points = sorted((each["step"], each[metric]) for each in report["candidates"] if each["step"] is not None)
    if len(points) < 2:
        return ""
    steps, values = zip(*points, strict=True)

    def spread(numbers: tuple[float, ...], size: int) -> list[float]:
        low, span = min(numbers), (max(numbers) - min(numbers)) or 1
        return [_MARGIN + (each - low) / span * (size - 2 * _MARGIN) for each in numbers]

    places = [(x, _HEIGHT - y) for x, y in zip(spread(steps, _WIDTH), spread(values, _HEIGHT), strict=True)]
    marks, every = "", math.ceil(len(points) / _MOST_LABELS)
    for number, ((x, y), (step, value)) in enumerate(zip(places, points, strict=True)):
        marks += f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"><title>{step}: {value:.4f}</title></circle>'
        if number % every == 0:
            marks += f'<text x="{x:.1f}" y="{y - 10:.1f}">{value:.3f}</text>'
            marks += f'<text x="{x:.1f}" y="{_HEIGHT - 20}">{step}</text>'
    line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    return (
        f"<h2>{metric.capitalize()} by step</h2>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img">'
        f'<polyline points="{line}" fill="none" stroke="#36c" stroke-width="2"/>{marks}</svg>'
    )


def _changed_answers(ranking: Ranking) -> str:
    """Against the baseline, or else the earliest of the other candidates."""
    (best, ours), *others = ranking.ranked
    before = ranking.baseline or min(others, key=lambda pair: pair[0].step or 0, default=None)
    if before is None or not ours.answers:
        return ""
    changed = [
        (new.prompt, new.expected, old.given, new.given)
        for old, new in zip(before[1].answers, ours.answers, strict=True)
        if old.given != new.given
    ]
    heading = f"<h2>{len(changed)} of {len(ours.answers)} answers changed</h2>"
    cut = f"<p>These are the first {_MOST_ANSWERS}.</p>" if len(changed) > _MOST_ANSWERS else ""
    return (
        heading + cut + _table([("prompt", "expected", before[0].name, best.name), *changed[:_MOST_ANSWERS]])
    )
