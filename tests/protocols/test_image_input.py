"""Each route takes an image, streamed or not, through the service in this process."""

import json
import threading

import pytest

from marula.storage.media import MediaReader
from marula.worker.frames import WorkerRequest
from marula.worker.service import Service
from tests.engine.support import runtime_for
from tests.loopback import Site
from tests.servers import ask
from tests.tiny_multimodal import chat, picture, seeing_model

CAT = picture(0)
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture(scope="module")
def site():
    with Site() as server:
        yield server


@pytest.fixture(scope="module")
def runtime(tmp_path_factory, site):
    return runtime_for(seeing_model(tmp_path_factory.mktemp("llava"), "llava"), media_prefixes=site.url)


def answer_to(runtime, url):
    return runtime.predict([{"messages": chat(url, "What?")} | GREEDY])[0]["text"]


def test_every_route_gives_the_same_answer(runtime):
    expected, service, messages = answer_to(runtime, CAT), Service(runtime), chat(CAT, "What?")
    assert expected != answer_to(runtime, picture(1))
    body = {"messages": messages} | GREEDY
    assert ask(service, {"instances": [body]})[1]["predictions"][0]["text"] == expected
    _, reply = ask(service, body | {"n": 2}, "/v1/chat/completions")
    assert [choice["message"]["content"] for choice in reply["choices"]] == [expected] * 2
    _, events = ask(service, body | {"stream": True}, "/v1/chat/completions")
    assert "".join(each["choices"][0]["delta"].get("content") or "" for each in events[:-1]) == expected
    assert ask(service, {"messages": messages}, "/tokenize")[1]["count"] == reply["usage"]["prompt_tokens"]

    parts = [
        {"type": "input_image", "image_url": CAT, "detail": "auto"},
        {"type": "input_text", "text": "What?"},
    ]
    body = {"input": [{"role": "user", "content": parts}], "temperature": 0, "max_output_tokens": 8}
    assert ask(service, body, "/v1/responses")[1]["output"][0]["content"][0]["text"] == expected
    _, events = ask(service, body | {"stream": True}, "/v1/responses")
    assert "".join(each["delta"] for each in events if "delta" in each) == expected


def test_a_bad_image_is_named(runtime):
    status, reply = ask(Service(runtime), {"messages": chat("?", CAT[:150])}, "/v1/chat/completions")
    assert (status, reply["error"]["param"]) == (400, "messages.0.content.1.image_url")


def test_a_slow_fetch_holds_nobody_up(runtime, site):
    service, text_was_answered, chunks = Service(runtime), threading.Event(), []

    def answer(exchange):
        text_was_answered.wait(5)
        exchange.reply(200, MediaReader().read(CAT, "file"))

    site.answer = answer
    for name, parts in {"image": (f"{site.url}/cat.png", "What?"), "text": ("What?",)}.items():
        body = json.dumps({"instances": [{"messages": chat(*parts)} | GREEDY]}).encode()
        chunks += service.take(WorkerRequest(name, "/predict", body))
    while service.busy:
        chunks += service.step()
        if chunks:
            text_was_answered.set()
    text, image = (json.loads(chunk.data)["predictions"][0] for chunk in chunks)
    assert text["prompt_tokens"] < image["prompt_tokens"]
    assert image["text"] == answer_to(runtime, CAT)
