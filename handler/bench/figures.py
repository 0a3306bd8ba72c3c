"""From the timings of single requests to throughput and percentiles."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

Figures = dict[str, float]

HEADINGS = {
    "requests_per_s": "requests/s",
    "items_per_s": "instances/s",
    "tokens_per_s": "tokens/s",
    "ttft_p50_ms": "first token\np50 ms",
    "ttft_p99_ms": "first token\np99 ms",
    "gap_p99_ms": "gap\np99 ms",
    "latency_p50_ms": "latency\np50 ms",
    "latency_p90_ms": "latency\np90 ms",
    "latency_p99_ms": "latency\np99 ms",
    "start_s": "start s",
    "peak_mb": "peak MB",
}


@dataclass
class Sample:
    """One request. Times are seconds on one monotonic clock."""

    started: float
    finished: float = 0
    # When each piece of a streamed reply came.
    arrivals: list[float] = field(default_factory=list)
    tokens: int = 0
    items: int = 1
    error: str | None = None


def percentile(values: Sequence[float], rank: float) -> float:
    """The smallest value that at least `rank` percent of the values do not exceed."""
    return sorted(values)[max(0, math.ceil(len(values) * rank / 100) - 1)]


def summarize(samples: Sequence[Sample]) -> Figures:
    """Failed requests count as time spent but not as work done. A figure with no data is left out."""
    good = [sample for sample in samples if not sample.error]
    seconds = max(sample.finished for sample in samples) - min(sample.started for sample in samples)
    figures: Figures = {"requests": len(samples), "errors": len(samples) - len(good), "seconds": seconds}
    work = {
        "requests": len(good),
        "items": sum(sample.items for sample in good),
        "tokens": sum(sample.tokens for sample in good),
    }
    figures |= {f"{unit}_per_s": count / seconds for unit, count in work.items() if count}
    waits = {
        "ttft": [sample.arrivals[0] - sample.started for sample in good if sample.arrivals],
        "gap": [late - early for sample in good for early, late in itertools.pairwise(sample.arrivals)],
        "latency": [sample.finished - sample.started for sample in good],
    }
    for name, values in waits.items():
        figures |= {f"{name}_p{rank}_ms": 1000 * percentile(values, rank) for rank in (50, 90, 99) if values}
    return figures


def print_table(corner: str, rows: Mapping[str, Mapping[str, float]], columns: Sequence[str]) -> None:
    """Print those of `columns` that any row has."""
    columns = [column for column in columns if any(column in row for row in rows.values())]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column(Text(corner), no_wrap=True)
    for column in columns:
        table.add_column(HEADINGS.get(column, column), justify="right")
    for name, row in rows.items():
        table.add_row(Text(name), *(_rounded(row[column]) if column in row else "-" for column in columns))
    console = Console()
    # Squeezed into a narrow terminal, rich would cut digits off.
    console.width = max(console.width, console.measure(table, options=console.options.update(width=999))[1])
    console.print(table)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 100 else f"{value:.3g}"
