"""Time Marula beside its peers on text generation. docs/bench.md describes each workload and contender.

scripts/bench/run                                     every workload that has a target
scripts/bench/run chat solo=4 --only marula,openvino  solo with 4 requests a round
scripts/bench/run wide --rounds 1                     what was not tuned for
scripts/bench/run classify --help                     the other benchmarks have their own options
"""

import argparse
import contextlib
import functools
import json
import math
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
from contenders import CONTENDERS, Command, LlamaCpp, Peer, Served
from workloads import TARGETED, WIDE, WORKLOADS, Workload

from marula.bench.figures import Figures


class Pool:
    """The loaded contenders. They stay loaded between rounds, and for the next workload if it has them."""

    def __init__(self) -> None:
        self._running: dict[Command, tuple[contextlib.ExitStack, Any]] = {}

    def get(self, contender: Served | Peer, workload: Workload) -> Any:
        command = contender.command(workload)
        if command not in self._running:
            stack = contextlib.ExitStack()
            self._running[command] = stack, stack.enter_context(contender.start(command))
        return self._running[command][1]

    def keep(self, commands: list[Command]) -> None:
        for command in self._running.keys() - commands:
            self._running.pop(command)[0].close()


def compare(
    workload: Workload, names: list[str], pool: Pool, options: argparse.Namespace
) -> dict[str, Figures]:
    nonce = uuid.uuid4().hex

    def turn(name: str, number: int) -> Figures:
        contender = CONTENDERS[name]
        if workload.by == "start_s":
            pool.keep([])
        # Contenders that share a server would otherwise find each other's prompts in its prefix cache.
        api = contender.api if isinstance(contender, Served) and contender.api != "stream" else ""
        instances = workload.instances(f"{nonce}{number}{api}")[: options.sample.get(name)]
        figures = contender.measure(pool.get(contender, workload), workload, instances)
        wanted, made = sum(each["max_tokens"] for each in instances), figures.get("tokens_per_s", 0)
        if made and instances[0]["ignore_eos"] and round(made * figures["seconds"]) != wanted:
            raise RuntimeError(f"{name} made {made * figures['seconds']:.0f} tokens instead of {wanted}")
        return figures

    # Whatever has to be converted is converted here, before anything is timed.
    commands = [CONTENDERS[name].command(workload) for name in names]
    pool.keep([] if workload.by == "peak_mb" else commands)
    warm_up = replace(workload, requests=2, prompt_tokens=(24, 24), output_tokens=(2, 2), system_tokens=0)
    for name in names:
        CONTENDERS[name].measure(pool.get(CONTENDERS[name], workload), warm_up, warm_up.instances(name))
    return harness.take_turns({name: functools.partial(turn, name) for name in names}, options.rounds)


def plot(results: Path, picture: Path) -> None:
    """One panel of bars for each throughput workload in a results file."""
    from matplotlib.figure import Figure

    entries = {name: entry for name, entry in json.loads(results.read_bytes()).items() if name in TARGETED}
    entries = {name: entry["results"] for name, entry in entries.items() if entry["by"] == "tokens_per_s"}
    heights = [len(rows) + 1 for rows in entries.values()]
    figure = Figure((8, 0.3 * sum(heights) + 0.25 * len(heights) + 0.5), layout="constrained")
    panels = figure.subplots(len(entries), squeeze=False, height_ratios=heights)[:, 0]
    for panel, (name, rows) in zip(panels, entries.items(), strict=True):
        colours = ["#c2571a" if contender.startswith("marula") else "#9aa3ad" for contender in rows]
        bars = panel.barh(list(rows), [row["tokens_per_s"] for row in rows.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f", padding=3)
        panel.set_title(name, loc="left", fontweight="bold")
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[-1].set_xlabel("output tokens a second; each panel has its own scale")
    figure.savefig(picture, dpi=130)


def _counts(text: str) -> dict[str, int]:
    return {name: int(count) for name, _, count in (part.partition("=") for part in text.split(","))}


def _arguments() -> tuple[dict[str, Workload], argparse.Namespace]:
    parser = harness.parser(__doc__)
    add = parser.add_argument
    names = functools.partial(str.split, sep=",")
    add("workloads", nargs="*", metavar="NAME[=REQUESTS]", help=f"wide, none, or: {', '.join(WORKLOADS)}")
    add("--only", type=names, metavar="A,B", help="time only these of a workload's contenders")
    add("--add", type=names, default=[], metavar="A,B", help=f"time these too: {', '.join(CONTENDERS)}")
    add("--sample", type=_counts, default={}, metavar="A=N,B=N", help="give slow ones the first N requests")
    add("--llama-cpp", nargs=2, type=Path, metavar=("SERVER", "GGUF"), help="your llama-server and its model")
    add("--model", help="a folder or Hub id, in place of each workload's own model")
    add("--prepare", action="store_true", help="only install and convert what the workloads need")
    add("--plot", type=Path, metavar="PICTURE", help="draw the results in the --json file")
    options = parser.parse_intermixed_args()
    options.sample = {"garden": 2} | options.sample
    if options.llama_cpp:
        CONTENDERS["llama.cpp"] = LlamaCpp(program=options.llama_cpp[0], gguf=options.llama_cpp[1])
    if unknown := {*(options.only or ()), *options.add, *options.sample} - CONTENDERS.keys():
        parser.error(f"unknown contender {unknown.pop()!r}; choose from: {', '.join(CONTENDERS)}")
    if options.plot and not options.json:
        parser.error("--plot draws the results in a file; name one with --json")
    chosen = {}
    for word in options.workloads or TARGETED:
        group, _, count = word.partition("=")
        for name in {"wide": list(WIDE), "none": []}.get(group, [group]):
            if name not in WORKLOADS or not (count or "0").isdigit():
                parser.error(
                    f"cannot read {word!r}; give NAME or NAME=REQUESTS, from: {', '.join(WORKLOADS)}"
                )
            requests = int(count or 0) or math.ceil(WORKLOADS[name].requests * options.scale)
            model = options.model or WORKLOADS[name].model
            chosen[name] = replace(WORKLOADS[name], requests=requests, model=model)
    return chosen, options


def main() -> None:
    workloads, options = _arguments()
    pool, failed = Pool(), []
    try:
        for title, workload in workloads.items():
            usual = [name for name in workload.contenders.split() if name in (options.only or CONTENDERS)]
            names = list(dict.fromkeys(usual + options.add))
            try:
                if options.prepare:
                    for name in names:
                        CONTENDERS[name].command(workload)
                elif names:
                    harness.report(title, compare(workload, names, pool, options), workload.by, options.json)
            except RuntimeError as error:
                print(f"{title} failed: {error}", file=sys.stderr)
                failed.append(title)
                pool.keep([])
    finally:
        pool.keep([])
    if options.plot:
        plot(options.json, options.plot)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
