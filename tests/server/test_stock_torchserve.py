"""A .mar on the stock `torchserve` command, with no gateway and TorchServe's default limits."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from marula.archive.pack import pack
from marula.errors import MarulaError
from marula.settings import Settings
from marula.torchserve.config import ENTRY_FILE, serving_files
from marula.torchserve.launcher import TorchServe
from tests import tiny
from tests.server import load_trial
from tests.server.fault_trial import ENDLESS
from tests.server.paced import text_of
from tests.servers import events_of, stock_torchserve, wait_for

pytestmark = pytest.mark.torchserve


@pytest.fixture(scope="module")
def server(tiny_llama, tiny_adapters, tmp_path_factory):
    mar = tmp_path_factory.mktemp("store") / "tiny.mar"
    adapters = {name: str(folder) for name, folder in tiny_adapters.items()}
    pack(Settings(model=str(tiny_llama), adapters=adapters, precision="float32"), mar, 10**9)
    with stock_torchserve(mar, "peft_serving", {"MODEL_ID": "/the/archive/owns/its/model"}) as running:
        running.predict_route = "/predictions/peft_serving/1.0/predict"
        yield running


@pytest.fixture(scope="module")
def paced_server(paced_env, tmp_path_factory):
    """An archive with no model takes it from the environment."""
    mar = tmp_path_factory.mktemp("store") / "empty.mar"
    pack(Settings(), mar, 10**9)
    with stock_torchserve(mar, env=paced_env | {"MARULA_MAX_BATCH": 1}) as running:
        yield running


def test_concurrent_plain_and_streamed_answers_equal_peft_alone(server, tiny_llama, tiny_adapters):
    def ask(number, instance):
        if number % 2:
            return server.predict([instance])[0]["text"]
        return "".join(event["delta"]["text"] for event in list(events_of(server.stream([instance])))[:-2])

    instances, texts = zip(*load_trial.reference_cases(tiny_llama, tiny_adapters, 12), strict=True)
    with ThreadPoolExecutor(16) as pool:
        assert tuple(pool.map(ask, range(len(instances)), instances)) == texts


def test_the_name_peft_serving_selects_model_gardens_dialect(server, tiny_llama):
    body = {"instances": [{"prompt": "Hello", "max_tokens": 5, "top_k": 1, "unknown": 1}]}
    output = tiny.reference_texts(tiny_llama, ["Hello"], 5)[0].strip("\n")
    assert server.post(body, "/predictions/peft_serving").json() == {
        "predictions": [f"Prompt:\nHello\nOutput:\n{output}"]
    }
    assert server.get("/predictions/peft_serving/1.0/info").json()["adapters"] == ["one", "two"]


def test_a_bad_request_harms_no_other(paced_server):
    events = events_of(paced_server.stream(["a"], steps=50, pause=0.01))
    for body, content_type, words in [
        (
            b'{"instances": [{"prompt": "a", "\xc3\xa9": 1}]}',
            "application/json",
            "instances[0].é: unknown field",
        ),
        (b'{"instances": ', "application/json", "not valid JSON"),
        (b"null", "application/json", "must be a JSON object"),
        (b'{"instances": ["\\ud83d"]}', "application/json", "not Unicode text"),
        (b'{"instances": ["a"]}', "application/x-www-form-urlencoded", "send Content-Type: application/json"),
    ]:
        response = paced_server.post(body, headers={"Content-Type": content_type})
        assert response.status_code == 400
        assert words in response.json()["error"]["message"]
    assert list(events)[-2]["prediction"] == {"text": text_of("a", 50)}


@pytest.mark.parametrize("content_type", [None, "application/json", "text/plain"])
def test_a_body_with_a_bom_is_read(paced_server, content_type):
    body = json.dumps({"instances": ["é"]}, ensure_ascii=False).encode("utf-8-sig")
    response = paced_server.post(body, headers={"Content-Type": content_type})
    assert response.json() == {"predictions": [{"text": "é0 "}]}


def test_a_stream_of_one_chunk_ends(paced_server):
    assert list(events_of(paced_server.stream(["a"])))[1:] == [
        {"index": 0, "prediction": {"text": "a0 "}},
        "[DONE]",
    ]


def test_a_failure_after_several_turns_keeps_its_status(paced_server):
    body = {"instances": [{"prompt": "a", "steps": 9, "pause": 0.02, "fail_at": 4}]}
    assert paced_server.post(body).status_code == 500


def test_a_reply_over_max_response_size_arrives_whole(paced_server):
    assert paced_server.predict(["a"], padding=2 * 10**7) == [{"text": "a0 " + "x" * 2 * 10**7}]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_the_only_slot(paced_server, stream):
    turns = paced_server.log.count("Backend received inference")
    with load_trial.open_request(
        paced_server, {"instances": ["a"], "parameters": ENDLESS | {"stream": stream}}
    ):
        wait_for(lambda: paced_server.log.count("Backend received inference") > turns + 5, "the request")
    assert paced_server.predict(["b"]) == [{"text": "b0 "}]


def test_the_launcher_reports_an_entry_file_that_cannot_start(tmp_path):
    files = serving_files("broken")
    files[ENTRY_FILE] = files[ENTRY_FILE].replace("marula.torchserve", "absent")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with TorchServe(tmp_path) as server, pytest.raises(MarulaError, match="Marula must be installed"):
        server.wait_until_ready()
    assert not server.folder.exists()
