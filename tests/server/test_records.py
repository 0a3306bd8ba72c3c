"""What the log, the replies, `/info` and the metrics say of a request."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from marula.messages import Request
from marula.server.metrics import MAX_ADAPTER_LABELS, Metrics
from marula.weights import version
from tests.engine.support import runtime_for
from tests.servers import events_of, serve, wait_for

BODY = {"prompt": "Elephants walk", "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_llama, tiny_adapters, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    shutil.copytree(tiny_adapters["one"], root / "a copy")
    adapters = [f"--adapter={name}={folder}" for name, folder in tiny_adapters.items()]
    env = {"MARULA_LOG_FORMAT": "json"}
    with serve(tiny_llama, "--backend", "embedded", "--adapter-root", root, *adapters, env=env) as server:
        yield server


def logged(server, response):
    def find():
        entries = map(json.loads, server.log.splitlines())
        return [each for each in entries if each.get("request_id") == response.headers["X-Request-Id"]]

    return wait_for(find, "the log line")[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_requests_line_and_metrics_say_where_its_time_went(server, stream):
    names = (
        "marula_first_token_seconds_count",
        'marula_adapter_tokens_total{adapter="two",kind="completion"}',
    )
    before = [server.metric(name) or 0 for name in names]
    response = server.post({"instances": [BODY] * 2, "parameters": {"adapter": "two", "stream": stream}})
    prediction = list(events_of(response))[-2]["prediction"] if stream else response.json()["predictions"][0]
    line = logged(server, response)
    assert (line["prompt_tokens"], line["completion_tokens"]) == (2 * prediction["prompt_tokens"], 40)
    assert (line["adapter"], line["version"]) == ("two", response.headers["X-Model-Version"])
    phases = [line[f"{phase}_seconds"] for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0 and sum(phases) <= line["seconds"]
    assert [server.metric(name) for name in names] == [before[0] + 1, before[1] + 40]
    assert server.metric("marula_engine_fallback") == 0


def test_replies_and_info_agree_on_versions(server):
    said = {}
    for name in ("base", "one", "two", "a copy"):
        response = server.post(BODY | {"model": name}, "/v1/completions")
        said[name] = response.json()["system_fingerprint"]
        assert said[name] == response.headers["X-Model-Version"]
    info = server.get("/info").json()
    adapted = {name: f"{info['version']}-{own}" for name, own in info["adapter_versions"].items()}
    assert said == {"base": info["version"]} | adapted
    assert said["a copy"] == said["one"] != said["two"]
    assert info["root_adapters"] == [server.get("/v1/models").json()["data"][-1]["id"]] == ["a copy"]


@pytest.mark.parametrize("whole_bytes", [0, 2**26])
def test_a_version_follows_each_tensor_and_no_readme(tmp_path, monkeypatch, whole_bytes):
    monkeypatch.setattr(version, "_WHOLE_BYTES", whole_bytes)

    def version_with(head, readme=""):
        tensors = {"body": torch.ones(10**5), "head": torch.tensor([head]), "tail": torch.ones(10**5)}
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "README.md").write_text(readme)
        return version.version_of(tmp_path)

    assert version_with(1.0) == version_with(1.0, "news") != version_with(2.0)


def test_the_adapter_label_is_bounded():
    metrics = Metrics()
    for number in range(MAX_ADAPTER_LABELS + 9):
        metrics.count("/predict", 200, 1.0, {str(number): [1, 1]})
    page = metrics.page().decode()
    assert page.count("\nmarula_adapter_requests_total{") == MAX_ADAPTER_LABELS + 1
    assert 'marula_adapter_requests_total{adapter="(other)",status="200"} 9.0' in page


def test_instances_that_wait_for_kv_blocks_count_as_waiting(tiny_llama):
    runtime = runtime_for(tiny_llama, kv_cache_size="256KiB")
    runtime.submit(Request("it", [BODY | {"prompt": f"{n} " * 100} for n in range(8)]))
    runtime.step()
    stats = runtime.stats()
    assert stats["running"] + stats["waiting"] == 8 and stats["waiting"] >= 5
