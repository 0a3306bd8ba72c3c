"""DistilBERT SST-2 on texts of mixed length (mean 50 tokens): Marula over HTTP, transformers in-process.

single: 16 clients with one text each.  bulk: one client with 64 texts a request.
A peer sees the same texts at the same moments, so it can sort only those that are waiting together.
"""

import random
import time
from collections.abc import Callable
from functools import partial

import torch
from harness import Server, parser, report, serve, take_turns
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from marula.bench.figures import Figures
from marula.bench.prose import passage
from marula.devices import choose_device, choose_dtype

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# Clients, and texts in a request.
WORKLOADS = {"single": (16, 1), "bulk": (1, 64)}
TEXTS = 128


def texts(count: int, seed: str) -> list[str]:
    draw = random.Random(seed)
    return [passage(draw, 6 + min(round(draw.expovariate(1 / 36)), 200)) for _ in range(count)]


def transformers_peer(precision: str) -> Callable[[list[str], int, int], Figures]:
    device = choose_device("auto")
    dtype = choose_dtype(precision, device, None)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=dtype).to(device)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    @torch.inference_mode()
    def classify(prompts: list[str], waiting: int, batch: int) -> Figures:
        started = time.perf_counter()
        for first in range(0, len(prompts), waiting):
            rows = sorted(tokenizer(prompts[first : first + waiting])["input_ids"], key=len)
            for row in range(0, len(rows), batch):
                inputs = tokenizer.pad({"input_ids": rows[row : row + batch]}, return_tensors="pt")
                model(**inputs.to(device)).logits.softmax(-1).tolist()
        return {"items_per_s": len(prompts) / (time.perf_counter() - started)}

    classify(texts(4, "warm-up"), 4, 2)
    return classify


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--workload", choices=WORKLOADS, action="append", help="default: both")
    options.add_argument("--precision", default="auto", help="for Marula and the peer alike")
    options.add_argument("--quantization", help="for Marula alone")
    options.add_argument(
        "--batches", type=int, nargs="+", default=[1, 4, 8, 16], help="the peer's batch sizes"
    )
    arguments = options.parse_args()
    peer = transformers_peer(arguments.precision)
    quantization = ["--quantization", arguments.quantization] if arguments.quantization else []

    with serve(arguments.release, MODEL, "--precision", arguments.precision, *quantization) as servers:

        def prompts(workload: str, number: int) -> list[str]:
            return texts(round(TEXTS * arguments.scale), f"{workload} {number}")

        def marula(server: Server, workload: str, number: int) -> Figures:
            (clients, size), fresh = WORKLOADS[workload], prompts(workload, number)
            return server.load(
                [{"instances": fresh[i : i + size]} for i in range(0, len(fresh), size)], clients
            )

        def transformers(workload: str, batch: int, number: int) -> Figures:
            clients, size = WORKLOADS[workload]
            return peer(prompts(workload, number), clients * size, batch)

        for server in servers.values():
            server.load([{"instances": [text]} for text in texts(16, "warm-up")], 16)
        for workload in arguments.workload or WORKLOADS:
            contenders = {name: partial(marula, server, workload) for name, server in servers.items()}
            for batch in arguments.batches:
                name = f"transformers, sorted batches of {batch}" if batch > 1 else "transformers, one by one"
                contenders[name] = partial(transformers, workload, batch)
            results = take_turns(contenders, arguments.rounds)
            report(f"classify-{workload}", results, "items_per_s", arguments.json)


if __name__ == "__main__":
    main()
