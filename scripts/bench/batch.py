"""`marula batch` beside the same rows through `marula serve` from 64 clients. Neither counts the load.

text: SmolLM2-135M, prompts of mixed length, answers of 8 to 64 tokens.  classify: DistilBERT SST-2.
"""

import json
import random
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import MARULA, parser, report, serve, take_turns

from marula.bench.figures import Figures
from marula.bench.prose import passage

CLIENTS = 64
# The model, and the rows of a round.
WORKLOADS = {
    "text": ("HuggingFaceTB/SmolLM2-135M-Instruct", 256),
    "classify": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", 1024),
}


def rows_of(workload: str, count: int, number: int) -> list[dict[str, Any]]:
    draw, rows = random.Random(f"{workload} {number}"), []
    for _ in range(count):
        decoding = {"max_tokens": draw.randint(8, 64), "temperature": 0, "ignore_eos": True}
        prompt = passage(draw, 6 + min(round(draw.expovariate(1 / 36)), 200))
        rows.append({"prompt": prompt} | (decoding if workload == "text" else {}))
    return rows


def batch(flags: list[str], workload: str, count: int, number: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "rows.jsonl")
        source.write_text("".join(f"{json.dumps(row)}\n" for row in rows_of(workload, count, number)))
        command = [*MARULA, "batch", *flags, str(source), "-o", f"{folder}/out.jsonl", "--json"]
        done = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {"items_per_s": done["rows"] / done["seconds"]}


def served(server: Any, workload: str, count: int, number: int) -> Figures:
    figures: Figures = server.load(
        [{"instances": [row]} for row in rows_of(workload, count, number)], CLIENTS
    )
    return figures


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--workload", choices=WORKLOADS, action="append", help="default: both")
    options.add_argument("--precision", default="auto")
    arguments = options.parse_args()
    for workload in arguments.workload or WORKLOADS:
        model, rows = WORKLOADS[workload]
        flags, count = [model, "--precision", arguments.precision], max(1, round(rows * arguments.scale))
        with serve(None, *flags) as servers:
            (server,) = servers.values()
            served(server, workload, min(CLIENTS, count), -1)
            contenders = {
                "marula batch": partial(batch, flags, workload, count),
                f"marula serve, {CLIENTS} clients": partial(served, server, workload, count),
            }
            results = take_turns(contenders, arguments.rounds)
        report(f"batch-{workload}", results, "items_per_s", arguments.json)


if __name__ == "__main__":
    main()
