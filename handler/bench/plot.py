"""Throughput and latency over rising concurrency, as a picture."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .figures import HEADINGS, Figures

SUFFIXES = [f".{name}" for name in FigureCanvasBase.get_supported_filetypes()]


def plot(levels: Mapping[int, Figures], path: Path) -> None:
    first = next(iter(levels.values()))
    throughput = "tokens_per_s" if "tokens_per_s" in first else "requests_per_s"
    panels = {
        HEADINGS[throughput]: [throughput],
        "time to first token, ms": ["ttft_p50_ms", "ttft_p99_ms"],
        "latency, ms": ["latency_p50_ms", "latency_p99_ms"],
    }
    panels = {title: names for title, names in panels.items() if names[0] in first}
    figure = Figure((4 * len(panels), 3.2), layout="constrained")
    for axes, (title, names) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, colour in zip(names, ("#c2571a", "#7d8794"), strict=False):
            values = [figures.get(name, float("nan")) for figures in levels.values()]
            axes.plot(list(levels), values, "o-", color=colour, label=name.split("_")[1])
        axes.set_xscale("log", base=2)
        axes.set_xticks(list(levels), list(map(str, levels)))
        axes.set(title=title, xlabel="clients", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.spines[["top", "right"]].set_visible(False)
        if len(names) > 1:
            axes.legend(frameon=False)
    figure.savefig(path, dpi=130)
