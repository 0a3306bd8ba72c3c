"""Time Marula beside its peers on text generation. docs/bench.md describes each workload and contender.

scripts/bench/run                                     every workload that has a target
scripts/bench/run chat solo=4 --only marula,openvino  solo with 4 requests a round
scripts/bench/run wide --rounds 1                     what was not tuned for
scripts/bench/run families                            other model families, with random weights
scripts/bench/run classify --help                     the other benchmarks have their own options
"""

import argparse
import functools
import json
import math
import sys
from dataclasses import replace
from pathlib import Path

import harness
from comparison import Pool, compare, with_release
from contenders import CONTENDERS, LlamaCpp
from workloads import FAMILIES, TARGETED, WIDE, WORKLOADS, Workload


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
    add(
        "workloads",
        nargs="*",
        metavar="NAME[=REQUESTS]",
        help=f"wide, families, none, or: {', '.join(WORKLOADS)}",
    )
    add("--only", type=names, metavar="A,B", help="time only these of a workload's contenders")
    add("--add", type=names, default=[], metavar="A,B", help=f"time these too: {', '.join(CONTENDERS)}")
    add("--sample", type=_counts, default={}, metavar="A=N,B=N", help="give slow ones the first N requests")
    add("--llama-cpp", nargs=2, type=Path, metavar=("SERVER", "GGUF"), help="your llama-server and its model")
    add("--model", help="a folder, Hub id or random:SHAPE, in place of each workload's own model")
    add("--prepare", action="store_true", help="only install and convert what the workloads need")
    add("--plot", type=Path, metavar="PICTURE", help="draw the results in the --json file")
    options = parser.parse_intermixed_args()
    options.sample = {"garden": 2} | options.sample
    if options.llama_cpp:
        CONTENDERS["llama.cpp"] = LlamaCpp(program=(str(options.llama_cpp[0]),), gguf=options.llama_cpp[1])
    if unknown := {*(options.only or ()), *options.add, *options.sample} - CONTENDERS.keys():
        parser.error(f"unknown contender {unknown.pop()!r}; choose from: {', '.join(CONTENDERS)}")
    if options.plot and not options.json:
        parser.error("--plot draws the results in a file; name one with --json")
    chosen = {}
    for word in options.workloads or TARGETED:
        group, _, count = word.partition("=")
        for name in {"wide": list(WIDE), "families": list(FAMILIES), "none": []}.get(group, [group]):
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
            chosen = with_release({name: CONTENDERS[name] for name in usual + options.add}, options.release)
            warm_up = replace(
                workload, requests=2, prompt_tokens=(24, 24), output_tokens=(2, 2), system_tokens=0
            )
            try:
                if options.prepare:
                    for contender in chosen.values():
                        contender.command(workload)
                elif chosen:
                    results = compare(workload, chosen, pool, options.rounds, warm_up, options.sample)
                    harness.report(title, results, workload.by, options.json)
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
