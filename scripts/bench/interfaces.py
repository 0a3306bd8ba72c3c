"""Each task through each interface, with default settings, on a small and a large input. No load is counted.

The library is the task's own call in process, in the precision that Marula chose.
`marula batch` starts anew for each turn, so it takes only the large input.
"""

import base64
import contextlib
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import av
import numpy as np
import prepare
import transformers
from harness import MARULA, listening, parser, report, take_turns
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer

import marula
from marula.bench.figures import Figures
from marula.bench.prose import passage

sys.path.append(str(Path(__file__).parents[2]))
from tests.tiny_media import recording, sound

Instances = list[dict[str, Any]]
Answer = Callable[[Instances], object]
LABELS = ["travel", "money", "weather"]


def _photo(draw: random.Random, width: int) -> str:
    picture = Image.frombytes("RGB", (40, 30), draw.randbytes(3600)).resize((width, width * 3 // 4))
    picture.save(file := io.BytesIO(), "JPEG")
    return base64.b64encode(file.getvalue()).decode()


def _speech(draw: random.Random, seconds: int) -> dict[str, Any]:
    audio = recording(sound(draw.randrange(2**32), seconds))
    return {"audio": base64.b64encode(audio).decode(), "max_tokens": 24, "language": "en"}


def _embed(folder: str, dtype: str) -> Answer:
    model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": dtype})
    return lambda instances: model.encode([each["prompt"] for each in instances], batch_size=8)


def _rerank(folder: str, dtype: str) -> Answer:
    model = CrossEncoder(folder, device="cpu", model_kwargs={"dtype": dtype})
    return lambda instances: model.predict([(e["query"], e["prompt"]) for e in instances], batch_size=8)


def _pipeline(task: str, read: Callable[[Any], Any], folder: str, dtype: str, **options: Any) -> Answer:
    run = transformers.pipeline(task, folder, device="cpu", dtype=dtype)
    return lambda instances: run([read(each) for each in instances], batch_size=8, **options)


def _samples(instance: dict[str, Any]) -> Any:
    with av.open(io.BytesIO(base64.b64decode(instance["audio"]))) as file:
        return np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])


@dataclass(frozen=True)
class Workload:
    model: str
    # One instance of a size: words, pixels across or seconds.
    instance: Callable[[random.Random, int], dict[str, Any]]
    small: int
    # How many instances, and their size.
    large: tuple[int, int]
    library: Callable[[str, str], Answer] | None = None


WORKLOADS = {
    "embed": Workload("intfloat/e5-small-v2", lambda d, n: {"prompt": passage(d, n)}, 6, (16, 330), _embed),
    "rerank": Workload(
        "cross-encoder/ms-marco-MiniLM-L6-v2",
        lambda d, n: {"query": passage(d, 8), "prompt": passage(d, n)},
        6,
        (24, 330),
        _rerank,
    ),
    "tag": Workload(
        "dslim/bert-base-NER",
        lambda d, n: {"prompt": passage(d, n)},
        6,
        (1, 2000),
        partial(_pipeline, "ner", itemgetter("prompt"), aggregation_strategy="first", stride=128),
    ),
    "answer": Workload(
        "distilbert/distilbert-base-cased-distilled-squad",
        lambda d, n: {"question": "Who was there?", "context": passage(d, n)},
        20,
        (1, 3000),
    ),
    "zero-shot": Workload(
        "facebook/bart-large-mnli",
        lambda d, n: {"prompt": passage(d, n), "candidate_labels": LABELS},
        6,
        (4, 60),
        partial(_pipeline, "zero-shot-classification", itemgetter("prompt"), candidate_labels=LABELS),
    ),
    "image": Workload(
        "google/vit-base-patch16-224",
        lambda d, n: {"image": _photo(d, n)},
        224,
        (8, 2000),
        partial(_pipeline, "image-classification", itemgetter("image")),
    ),
    "speech": Workload(
        "openai/whisper-tiny",
        _speech,
        3,
        (4, 28),
        partial(
            _pipeline,
            "automatic-speech-recognition",
            _samples,
            generate_kwargs={"max_new_tokens": 24, "language": "en"},
        ),
    ),
}


def _timed(answer: Answer, instances: Instances) -> float:
    started = time.perf_counter()
    answer(instances)
    return time.perf_counter() - started


def _served(server: Any, instances: Instances) -> float:
    return float(server.load([{"instances": instances}], 1)["seconds"])


def _batch(folder: str, instances: Instances) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "in.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in instances))
        command = [*MARULA, "batch", folder, f"{scratch}/in.jsonl", "-o", f"{scratch}/out.jsonl", "--json"]
        return float(json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["seconds"])


def compare(name: str, workload: Workload, arguments: Any) -> None:
    folder = str(prepare.folder(workload.model))

    def turn(way: Callable[[Instances], float], count: int, size: int, calls: int, number: int) -> Figures:
        draw = random.Random(f"{name} {size} {number}")
        requests = [[workload.instance(draw, size) for _ in range(count)] for _ in range(calls)]
        return {"request_ms": 1000 * statistics.median(map(way, requests))}

    with contextlib.ExitStack() as stack:
        ways: dict[str, Callable[[Instances], float]] = {}
        for backend in ("torchserve", "embedded"):
            server = stack.enter_context(listening([*MARULA, "serve", folder, f"--backend={backend}"]))
            ways[backend] = partial(_served, server)
        model = stack.enter_context(marula.load(folder))
        ways["marula.load"] = partial(_timed, model.predict)
        if workload.library:
            ways["library"] = partial(_timed, workload.library(folder, model.info["precision"]))
        for way in ways.values():
            turn(way, 1, workload.small, 2, -1)
        small = {each: partial(turn, way, 1, workload.small, 3) for each, way in ways.items()}
        report(f"{name}, small", take_turns(small, arguments.rounds), "request_ms", arguments.json)
        ways["marula batch"] = partial(_batch, folder)
        large = {each: partial(turn, way, *workload.large, 1) for each, way in ways.items()}
        report(f"{name}, large", take_turns(large, arguments.rounds), "request_ms", arguments.json)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--workload", choices=WORKLOADS, action="append", help="default: all")
    arguments = options.parse_args()
    for name in arguments.workload or WORKLOADS:
        compare(name, WORKLOADS[name], arguments)


if __name__ == "__main__":
    main()
