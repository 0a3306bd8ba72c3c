"""Input just under each limit of docs/limits.md, beside a bystander and under a memory cap. Linux only."""

import contextlib
import json
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from marula.protocols.body import MAX_BODY_BYTES, MAX_BRACKETS, MAX_INSTANCES, MAX_NESTING, MAX_VALUES
from marula.protocols.predict import MAX_REPEATED_BYTES
from marula.text.schemas import MAX_LINKED_SUBSCHEMAS, MAX_PROPERTIES
from tests import tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.servers import serve

CONTEXT = 8192
ROOM = MAX_BODY_BYTES - 200_000
MEMORY_CAP = 2 * 2**30
LONGEST_WAIT = 1.0
ONE = {"max_tokens": 1}
BYSTANDERS = {
    "text": {"prompt": "a", "max_tokens": 8, "ignore_eos": True},
    "seq2seq": {"prompt": "a", "max_tokens": 8},
    "classifier": {"prompt": "a"},
    "image": {"prompt": "a", "steps": 1},
}


def words(size):
    return (tiny.TEXT * (size // len(tiny.TEXT) + 1))[:size]


def predict(instances, **parameters):
    return {"instances": instances, "parameters": parameters}


def with_schema(schema, count=1, max_tokens=8):
    return predict(["a"] * count, json_schema=schema, max_tokens=max_tokens)


def properties(count, prefix="p"):
    return {"type": "object", "properties": {f"{prefix}{n}": {"type": "string"} for n in range(count)}}


def chain(length, link):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def text_cases():
    """Each is a name, the bodies to send at once, and perhaps their route."""
    stops = [f"{n}" + "a" * 1020 for n in range(64)]
    turns = [{"role": "user", "content": "a"}] * (MAX_VALUES // 3 - 10)
    chat = {"@requestFormat": "chatCompletions", "messages": turns[:1]} | ONE
    yield "body", [predict([words(ROOM)])]
    yield "open bodies", [predict([words(ROOM)])] * 7
    yield "body of one word", [predict(["a" * ROOM])]
    yield "body of escapes", [predict(["😀" * (ROOM // 12)])]
    yield "body of numbers", [b'{"instances": [%b1]}' % (b"1.0," * (ROOM // 4))]
    yield "body of long numbers", [predict([[10**300] * (ROOM // 303)])]
    yield "body of strings", [b'{"instances": [%b""]}' % (b'"ab",' * (ROOM // 5))]
    yield "brackets", [predict([[[]] * (MAX_BRACKETS - 10)])]
    yield "values", [predict([{"messages": turns}], **ONE)]
    yield "nesting", [with_schema(nested(MAX_NESTING - 4))]
    yield "instances", [predict(["a"] * MAX_INSTANCES, **ONE)]
    yield "chat instances", [{"instances": [chat] * MAX_INSTANCES}]
    yield "choices", [{"prompt": [words(400)] * 32, "n": 128} | ONE], "/v1/completions"
    yield "parameters", [predict(["a"] * (MAX_REPEATED_BYTES // 66_000), stop=stops, **ONE)]
    yield "repeated prompt", [predict([{}] * 600 + [{"top_p": 7}], prompt=words(CONTEXT), **ONE)]
    yield "context", [predict([words(int(1.6 * CONTEXT))], **ONE)]
    yield "stop strings", [predict(["a"] * 56, stop=stops, max_tokens=100, ignore_eos=True)]
    yield "logprobs", [predict(["a"] * 56, logprobs=20, max_tokens=300, ignore_eos=True)]
    yield "adapter name", [predict([{"prompt": "a", "adapter": "a/" * 511 + "a"}] * MAX_INSTANCES)]
    yield "properties", [with_schema(properties(MAX_PROPERTIES), 16, 1)]
    yield "optional properties", [with_schema(properties(1000), 56)]
    yield "many optional properties", [with_schema(properties(MAX_PROPERTIES), 16)]
    yield "shared schema", [with_schema(properties(400), MAX_INSTANCES, 1)]
    yield "schemas", [predict([{"prompt": "a", "json_schema": {"const": n}} for n in range(1500)], **ONE)]
    yield "schema size", [with_schema({"enum": [f"v{n * 7919}" for n in range(19_000)]}, 56)]
    yield (
        "references",
        [with_schema(chain(MAX_LINKED_SUBSCHEMAS // 3 - 1, lambda to: {"properties": {"a": to}}))],
    )
    yield (
        "references in lists",
        [with_schema(chain(MAX_LINKED_SUBSCHEMAS // 2 - 1, lambda to: {"items": to}))],
    )


def seq2seq_cases():
    yield "characters", [predict([words(64 * 500)] * 64, **ONE)]
    yield "beams", [predict(["a"] * 56, num_beams=16, max_tokens=20)]


def classifier_cases():
    long = words(1_000_000)
    yield "characters", [predict([long] * 15, truncate=True)]
    yield "characters, refused", [predict([long])] * 4
    yield "pair", [predict([{"prompt": long, "text_pair": long}], truncate=True)]
    yield "instances", [predict([words(60)] * MAX_INSTANCES, truncate=True)]


def image_cases():
    yield "characters", [predict([words(20_000)] * 8, truncate=True, steps=1)]
    yield "steps", [predict(["a"], steps=150, guidance_scale=100)]


CASES = {"text": text_cases, "seq2seq": seq2seq_cases, "classifier": classifier_cases, "image": image_cases}


def sweep(backend, folder, kinds):
    (folder / "root").mkdir(parents=True)
    makers = {
        "text": lambda place: tiny.causal_lm(place, max_position_embeddings=CONTEXT),
        "seq2seq": tiny_seq2seq.seq2seq_lm,
        "classifier": tiny_classifiers.classifier,
        "image": tiny_diffusion.stable_diffusion,
    }
    flags = ("--backend", backend, "--precision", "float32", "--adapter-root", folder / "root")
    for kind in kinds:
        makers[kind](folder / kind)
        with serve(folder / kind, *flags) as server:
            worker = server.worker()
            worker.rlimit(resource.RLIMIT_DATA, (worker.memory_info().data + MEMORY_CAP,) * 2)
            for name, bodies, *route in CASES[kind]():
                yield f"{kind}, {name}", _beside_a_bystander(server, BYSTANDERS[kind], bodies, *route)


def _beside_a_bystander(server, instance, bodies, route=None):
    """`wait_cpu` is what the worker computed during the longest wait, and so holds on a busy machine too."""
    worker, over = server.worker(), threading.Event()
    bodies = [body if isinstance(body, bytes) else json.dumps(body).encode() for body in bodies]

    def clocks():
        return time.monotonic(), sum(worker.cpu_times()[:2])

    def ask():
        before = clocks()
        server.predict([instance])
        return [after - start for after, start in zip(clocks(), before, strict=True)]

    def stand_by():
        waits = [ask()]
        while not over.wait(0.05):
            waits.append(ask())
        return waits

    usual, start = min(ask() for _ in range(2)), worker.memory_info().rss
    # This resets the process's peak.
    with contextlib.suppress(OSError):
        Path(f"/proc/{worker.pid}/clear_refs").write_text("5")
    with ThreadPoolExecutor(1 + len(bodies)) as clients:
        bystander = clients.submit(stand_by)
        try:
            statuses = set(clients.map(lambda body: server.post(body, route).status_code, bodies))
        finally:
            over.set()
    wait, cpu = (max(each) - alone for *each, alone in zip(*bystander.result(), usual, strict=True))
    peak = int(Path(f"/proc/{worker.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    return {
        "sent_mb": round(sum(map(len, bodies)) / 1e6, 1),
        "status": "/".join(map(str, sorted(statuses))),
        "wait": round(wait, 2),
        "wait_cpu": round(cpu, 2),
        "grew_mb": round((peak - start) / 1e6),
        "failed": int(wait > LONGEST_WAIT or max(statuses) >= 500),
    }
