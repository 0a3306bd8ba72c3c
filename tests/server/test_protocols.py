"""The predict format and Model Garden's dialect, through the service in this process."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.descriptions import describe
from marula.errors import MarulaError
from marula.messages import Event
from marula.protocols import body as limits
from marula.protocols.base import Call
from marula.protocols.body import read_body
from marula.protocols.garden import GARDEN_ROUTE, Garden
from marula.runtime import Runtime
from marula.settings import Settings
from marula.worker import service as service_module
from marula.worker.frames import ABORT, Unpacker, WorkerRequest, pack
from marula.worker.service import Service
from tests import tiny
from tests.servers import ask, parse_events

GREEDY = {"max_tokens": 6, "temperature": 0}
PROMPTS = [" The marula tree\n", "Éléphants walk"]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def runtime(tiny_llama):
    return Runtime(Settings(model=str(tiny_llama), precision="float32", max_model_len=256))


@pytest.fixture(scope="module")
def service(runtime):
    return Service(runtime)


@pytest.fixture(scope="module")
def expected(tiny_llama):
    return tiny.reference_texts(tiny_llama, PROMPTS, 6)


def test_predictions_come_in_order_and_instances_override_parameters(service, expected, tiny_llama):
    instances = [PROMPTS[0], {"prompt": PROMPTS[1], "max_tokens": 2.0}]
    status, reply = ask(service, {"instances": instances, "parameters": GREEDY})
    assert status == 200
    assert [each["text"] for each in reply["predictions"]] == [
        expected[0],
        *tiny.reference_texts(tiny_llama, PROMPTS[1:], 2),
    ]


def test_deltas_join_to_each_instances_prediction(service, expected):
    status, events = ask(service, {"instances": PROMPTS, "parameters": GREEDY | {"stream": True}})
    assert (status, events.pop()) == (200, "[DONE]")
    for index, text in enumerate(expected):
        *deltas, last = [event for event in events if event["index"] == index]
        assert "".join(event["delta"]["text"] for event in deltas) == last["prediction"]["text"] == text


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "the body is empty"),
        (b'{"instances": ["a",]}', 400, "not valid JSON"),
        (b'{"instances": [{"prompt": "a", "temperature": NaN}]}', 400, "NaN is not"),
        (b'{"instances": [{"prompt": "a", "temperature": 1e999}]}', 400, "1e999 is too large"),
        (b'{"instances": ["a"], "parameters": {"temperature": -1e999}}', 400, "1e999 is too large"),
        (b'{"@requestFormat": "chatCompletions", "messages": [], "top_p": 1e999}', 400, "is too large"),
        (b'{"instances": ["\xed\xa0\xbd"]}', 400, "not Unicode text"),
        (b'{"instances": ["caf\xe9"]}', 400, "use UTF-8"),
        (b'{"instances": ["\\ud83d"]}', 400, "not Unicode text"),
        (b'{"instances": [' + b"9" * 9999 + b"]}", 400, "is too large"),
        (["a"], 400, "must be a JSON object"),
        ({"prompt": "a"}, 400, "instances: give a list"),
        ({"instances": []}, 400, "instances: give a list"),
        ({"instances": ["a", 7]}, 400, "instances[1]: must be a string or an object"),
        ({"instances": ["a", {"prompt": "b", "max_token": 1}]}, 400, "instances[1].max_token: unknown field"),
        ({"instances": [{"prompt": "a", "top_p": 2}]}, 400, "instances[0].top_p"),
        ({"instances": [{"prompt": "a", "stream": "no"}]}, 400, "instances[0].stream"),
        ({"instances": [{"prompt": "a", "adapter": "/etc", "stream": True}]}, 400, "instances[0].adapter"),
        ({"instances": [{"prompt": "a", "dynamic-lora": "gs://b/x"}]}, 400, "adapter"),
        ({"instances": ["a"], "max_tokens": 1}, 400, "max_tokens: unknown field"),
        ({"instances": ["a"], "parameters": []}, 400, "parameters: must be an object"),
        (b'{"instances":' + b"[" * 64 + b"]" * 64 + b"}", 400, "more than 64 levels"),
        (b"[" * 100_000, 400, "more than 64 levels"),
        (b'{"instances":[' + b"[]," * limits.MAX_BRACKETS + b"[]]}", 413, "brackets"),
        ({"instances": [{"prompt": "a", "stop": [0] * limits.MAX_VALUES}]}, 413, "JSON values"),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413, "16 MiB"),
        ({"instances": ["a"] * (limits.MAX_INSTANCES + 1)}, 413, "4097 instances"),
        ({"instances": [{}] * 4000, "parameters": {"prompt": "a" * 20_000}}, 413, "once for each instance"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused_with_its_cause(service, body, status, words):
    answered, reply = ask(service, body)
    assert answered == reply["error"]["code"] == status
    assert words in reply["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_gives_the_same_answer(service, expected, encoding):
    text = json.dumps({"instances": PROMPTS, "parameters": GREEDY}, indent=2, ensure_ascii=False)
    _, reply = ask(service, f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert [each["text"] for each in reply["predictions"]] == expected


def test_a_reply_over_the_limit_is_refused_and_its_work_stops(service, runtime, monkeypatch):
    monkeypatch.setattr(limits, "MAX_REPLY_BYTES", 150)
    status, reply = ask(service, {"instances": ["a"] * 200, "parameters": GREEDY})
    assert (status, runtime.busy) == (413, False)
    assert "the reply is over the limit" in reply["error"]["message"]


def test_held_back_deltas_arrive_together_and_before_an_error(service, runtime, monkeypatch):
    monkeypatch.setattr(service_module, "_PAUSE_FOR_EACH", math.inf)
    monkeypatch.setattr(service_module, "_LONGEST_PAUSE", 10**9)
    steps = [[Event("x", 0, {"text": text})] for text in ("a", "\u2028", "c")]
    steps.append([Event("x", 0, error=MarulaError("it broke"))])
    monkeypatch.setattr(runtime, "step", iter(steps).__next__)
    service.take(WorkerRequest("x", "/predict", b'{"instances": [{"prompt": "a", "stream": true}]}'))
    (first,), [], [], (last,) = (service.step() for _ in steps)
    *deltas, failure = parse_events((first.data + last.data).splitlines())
    assert [event["delta"]["text"] for event in deltas] == ["a", "\u2028", "c"]
    assert (failure["error"]["message"], last.data.isascii(), runtime.busy) == ("it broke", True, False)


def test_an_aborted_request_sends_nothing_more(service, runtime):
    body = {"instances": ["a"], "parameters": {"max_tokens": 99, "ignore_eos": True, "stream": True}}
    assert service.take(WorkerRequest("x", "/predict", json.dumps(body).encode())) == []
    service.step()
    service.take(WorkerRequest("x", ABORT))
    assert (service.busy, runtime.busy, service.step()) == (False, False, [])


def test_garden_route_gives_that_containers_reply_and_ignores_unknown_fields(service, expected):
    instances = [
        {"prompt": PROMPTS[0], "max_tokens": 6, "top_k": 1, "n": 1, "top_p": None},
        {"prompt": PROMPTS[1], "max_tokens": 6, "top_k": 1, "raw_response": True},
    ]
    status, reply = ask(service, {"instances": instances, "extra": 1}, GARDEN_ROUTE)
    output = expected[0].strip("\n")
    assert (status, reply) == (
        200,
        {"predictions": [f"Prompt:\nThe marula tree\nOutput:\n{output}", expected[1]]},
    )


def test_a_garden_task_name_selects_the_dialect_on_every_predict_route(tiny_llama, expected):
    named = Settings(model=str(tiny_llama), task="causal-language-modeling-lora", precision="float32")
    _, reply = ask(Service(Runtime(named)), {"instances": [{"prompt": PROMPTS[1]} | GREEDY]})
    assert reply["predictions"][0].split("\nOutput:\n") == [f"Prompt:\n{PROMPTS[1]}", expected[1].strip("\n")]


def test_garden_defaults_hold_for_each_instance_apart(service):
    call = Call("id", GARDEN_ROUTE, service.describe())
    first, second = Garden({"instances": [{"prompt": "a", "top_k": 3}, "b"]}, call).instances
    assert second == {"prompt": "b", "temperature": 1, "top_p": 1, "top_k": 10, "max_length": 200}
    assert first == second | {"prompt": "a", "top_k": 3}


@pytest.mark.parametrize(
    ("task", "result", "prediction"),
    [
        ("text-classification", {"label": "b", "index": 1, "scores": {}}, 1),
        ("text-to-image", {"image": "AAAA", "mime_type": "image/jpeg", "seed": 1}, "AAAA"),
    ],
)
def test_garden_answers_other_tasks_with_the_bare_value(task, result, prediction):
    served = {"output": describe(task).output, "options": ["prompt"]}
    codec = Garden({"instances": ["a"]}, Call("id", GARDEN_ROUTE, served))
    assert codec.instances == [{"prompt": "a"}]
    assert codec.reply([result]) == {"predictions": [prediction]}


@settings(max_examples=400)
@given(st.integers(0, 60), st.integers(0, 4), st.binary(max_size=6))
def test_a_damaged_body_is_read_or_refused(place, removed, inserted):
    raw = b'{"instances": [{"prompt": "\\u00e9", "stop": ["a"], "top_p": 0.5e0}]}'
    raw = raw[:place] + inserted + raw[place + removed :]
    try:
        assert read_body(raw) == json.loads(raw)
    except MarulaError as error:
        assert error.status == 400


@settings(max_examples=300)
@given(data=st.data(), route=st.sampled_from(["/predict", GARDEN_ROUTE]))
def test_any_values_in_any_fields_are_answered_or_get_a_400(service, runtime, data, route):
    names = st.sampled_from([*service.describe()["options"], "stream", "dynamic-lora", "raw_response", "x"])
    fields = st.dictionaries(names, JSON_VALUES, max_size=2)
    body = {
        "instances": [{"prompt": "a", "max_tokens": 2} | data.draw(fields)],
        "parameters": data.draw(fields),
    }
    status, reply = ask(service, body, route)
    assert status in (200, 400), reply
    assert not runtime.busy


@given(st.lists(st.tuples(st.text(), st.integers(), st.binary())), st.integers(1, 40))
def test_frames_survive_being_cut_anywhere(frames, size):
    data, unpacker = b"".join(map(pack, frames)), Unpacker()
    parts = [data[start : start + size] for start in range(0, len(data), size)]
    assert [frame for part in parts for frame in unpacker.feed(part)] == frames
    assert not unpacker.midway
