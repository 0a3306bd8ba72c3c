"""Embeddings, reranking and tagging: Marula over HTTP, beside each task's library and OpenVINO in-process.

One client sends 64 texts of 8 to 80 words a request. The peers sort each request's texts into batches.
`--prepare` only downloads and converts. `--short` then runs all three in about two minutes.
"""

import contextlib
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import prepare
import transformers
from harness import Server, parser, report, serve, take_turns
from sentence_transformers import CrossEncoder, SentenceTransformer

from marula.bench.figures import Figures
from marula.bench.prose import passage

REQUEST = 64
QUERY = "what did the people of the town say about the river"
# Runs a request's texts in batches of a size.
Peer = Callable[[list[str], int], Any]


def _embed(model: str, dtype: str) -> Peer:
    encoder = SentenceTransformer(model, device="cpu", model_kwargs={"dtype": dtype})
    return lambda texts, batch: encoder.encode(texts, batch_size=batch)


def _rerank(model: str, dtype: str) -> Peer:
    encoder = CrossEncoder(model, device="cpu", model_kwargs={"dtype": dtype})
    return lambda texts, batch: encoder.rank(QUERY, texts, batch_size=batch)


def _tag(model: str, dtype: str) -> Peer:
    tag = transformers.pipeline("ner", model, device="cpu", dtype=dtype, aggregation_strategy="first")
    return lambda texts, batch: tag(sorted(texts, key=len), batch_size=batch)


@dataclass(frozen=True)
class Workload:
    model: str
    # What OpenVINO's exporter calls the task.
    export: str
    library: Callable[[str, str], Peer]
    route: str
    body: Callable[[list[str]], dict[str, Any]]
    # In a round.
    requests: int


WORKLOADS = {
    "embed": Workload(
        "sentence-transformers/all-MiniLM-L6-v2",
        "feature-extraction",
        _embed,
        "/v1/embeddings",
        lambda texts: {"input": texts},
        8,
    ),
    "rerank": Workload(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        "text-classification",
        _rerank,
        "/rerank",
        lambda texts: {"query": QUERY, "documents": texts},
        8,
    ),
    "tag": Workload(
        "dslim/bert-base-NER", "token-classification", _tag, "/predict", lambda texts: {"instances": texts}, 1
    ),
}


def requests_of(count: int, seed: str) -> list[list[str]]:
    draw = random.Random(seed)
    return [[passage(draw, draw.randint(8, 80)) for _ in range(REQUEST)] for _ in range(count)]


@contextlib.contextmanager
def openvino(name: str, workload: Workload, precision: str) -> Iterator[Peer]:
    script, model = Path(__file__).with_name("peer_openvino_encoder.py"), exported(workload)
    command = [prepare.openvino_python(), script, model, name, precision]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(texts: list[str], batch: int) -> None:
            print(
                json.dumps([[(QUERY, each) for each in texts] if name == "rerank" else texts, batch]),
                file=process.stdin,
                flush=True,
            )
            if not process.stdout.readline():
                raise RuntimeError("OpenVINO's process ended")

        yield run


def exported(workload: Workload) -> Path:
    return prepare.openvino_model(workload.model, "fp32", workload.export)


def compare(name: str, workload: Workload, arguments: Any) -> None:
    folder, count = str(prepare.folder(workload.model)), max(1, round(workload.requests * arguments.scale))

    def marula(server: Server, number: int) -> Figures:
        bodies = [workload.body(texts) for texts in requests_of(count, f"{name} {number}")]
        figures = server.load(bodies, 1, workload.route)
        return figures | {"items_per_s": count * REQUEST / figures["seconds"]}

    def in_process(peer: Peer, batch: int, number: int) -> Figures:
        fresh, started = requests_of(count, f"{name} {number}"), time.perf_counter()
        for texts in fresh:
            peer(texts, batch)
        return {"items_per_s": count * REQUEST / (time.perf_counter() - started)}

    with contextlib.ExitStack() as stack:
        peers = {"OpenVINO": stack.enter_context(openvino(name, workload, arguments.precision))}
        flags = (folder, "--precision", arguments.precision)
        servers = stack.enter_context(serve(arguments.release, *flags))
        servers["Marula, int8"] = stack.enter_context(serve(None, *flags, "--quantization", "int8"))["Marula"]
        peers["library"] = workload.library(folder, arguments.precision)
        warm_up = requests_of(1, "warm-up")[0][: 8 * workload.requests]
        for server in servers.values():
            server.load([workload.body(warm_up)] * 2, 1, workload.route)
        contenders = {each: partial(marula, server) for each, server in servers.items()}
        for each, peer in peers.items():
            peer(warm_up, 8)
            for batch in arguments.batches:
                contenders[f"{each}, sorted batches of {batch}"] = partial(in_process, peer, batch)
        report(name, take_turns(contenders, arguments.rounds), "items_per_s", arguments.json)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all")
    options.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help="for all alike"
    )
    options.add_argument("--batches", type=int, nargs="+", default=[4, 8, 32], help="the peers' batch sizes")
    options.add_argument("--short", action="store_true", help="half the work, and batches of 8 alone")
    options.add_argument("--prepare", action="store_true", help="download and convert, and time nothing")
    arguments = options.parse_args()
    if arguments.short:
        arguments.scale, arguments.batches = arguments.scale / 2, [8]
    chosen = {name: WORKLOADS[name] for name in arguments.workload or WORKLOADS}
    for workload in chosen.values():
        exported(workload)
    for name in () if arguments.prepare else chosen:
        compare(name, chosen[name], arguments)


if __name__ == "__main__":
    main()
