"""What the container does for a deployment, without a server."""

import json

import pytest
import torch

from marula import devices
from marula.errors import ModelError, UsageError
from marula.runtime import Runtime
from marula.settings import load_settings
from marula.worker.frames import WorkerRequest
from marula.worker.service import Service
from tests import tiny

MARK = {"@requestFormat": "chatCompletions"}
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 4, "temperature": 0}


@pytest.fixture(scope="module")
def runtime(tiny_llama):
    runtime = Runtime(load_settings({"model": str(tiny_llama)}, environ={}))
    yield runtime
    runtime.close()


def start(runtime, monkeypatch, instance):
    tested = load_settings(environ={"MARULA_TEST_INSTANCE": json.dumps(instance)}).test_instance
    monkeypatch.setattr(runtime, "settings", runtime.settings.model_copy(update={"test_instance": tested}))
    return Service(runtime)


@pytest.mark.parametrize("instance", [CHAT, CHAT | MARK, {"inputs": "Hi"}, CHAT | {"stream": True}])
def test_the_test_instance_may_have_any_form_that_clients_send(runtime, monkeypatch, instance):
    assert not start(runtime, monkeypatch, instance).busy


def test_a_model_that_fails_its_test_instance_does_not_start(runtime, monkeypatch):
    with pytest.raises(ModelError, match=r"fails its test instance: .*unknown adapter 'legal'"):
        start(runtime, monkeypatch, CHAT | {"adapter": "legal"})


@pytest.mark.parametrize("body", [MARK | CHAT, MARK | {"instances": [CHAT]}])
def test_the_request_format_may_be_at_the_top_level(runtime, tiny_llama, body):
    service = Service(runtime)
    chunks = service.take(WorkerRequest("1", "/predict", json.dumps(body).encode()))
    while not chunks:
        chunks = service.step()
    reply = json.loads(chunks[0].data)
    (completion,) = reply["predictions"] if "instances" in body else [reply]
    expected = tiny.reference_texts(tiny_llama, ["[user] Hi\n[assistant] "], 4)
    assert [completion["choices"][0]["message"]["content"]] == expected


def test_a_driver_that_is_too_old_is_named(monkeypatch):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020). Please update")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(UsageError, match=r"driver .* is too old \(found version 12020\)\. .* CUDA 13\.0"):
        devices.choose_device("cuda")
