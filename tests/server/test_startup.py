"""How `marula serve` starts, and how it fails to."""

import json
import re
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest

from marula.archive.pack import pack
from marula.errors import UsageError
from marula.settings import Settings, variables_of
from marula.worker.startup import load_service
from tests import tiny
from tests.fake_gcs import FakeGcs
from tests.server.fault_trial import assert_nothing_left
from tests.servers import BACKENDS, MARULA, free_port, serve

ROOT = Path(__file__).parents[2]


def refusal(*arguments):
    done = subprocess.run([MARULA, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stderr.splitlines()[-1]


@pytest.fixture
def held_bucket():
    """Its downloads wait until `release` is set."""
    with FakeGcs() as bucket:
        bucket.release = threading.Event()
        bucket.on_download = lambda *_: bucket.release.wait() and None
        yield bucket
        bucket.release.set()


def test_the_port_opens_before_the_archive_in_aip_storage_uri_is_fetched(tiny_llama, held_bucket, tmp_path):
    pack(Settings(model=str(tiny_llama), precision="float32"), tmp_path / "model.mar", 10**9)
    uri = held_bucket.put_folder("gs://bucket/artifacts", tmp_path)
    env = {"AIP_STORAGE_URI": uri, "AIP_HTTP_PORT": free_port(), "MODEL_ID": "ignored/model"}
    with serve(env=env, wait=False) as server:
        server.wait_until(lambda: held_bucket.downloads, "the download")
        assert server.get("/health").status_code == server.post({"instances": ["a"]}).status_code == 503
        assert server.metric("marula_ready") == 0
        held_bucket.release.set()
        server.wait_until_healthy()
        (answer,) = server.predict(["Hello"], max_tokens=5, temperature=0)
        assert [answer["text"]] == tiny.reference_texts(tiny_llama, ["Hello"], 5)
        assert server.get("/info").json()["model"] == f"{uri}/model.mar"
        assert f"Loaded {uri}/model.mar (" in server.log


def test_without_java_it_says_so_and_sigterm_ends_a_download(tiny_llama, held_bucket, tmp_path):
    uri = held_bucket.put_folder("gs://bucket/model", tiny_llama)
    with serve(uri, env={"JAVA_HOME": tmp_path}, wait=False) as server:
        server.wait_until(lambda: held_bucket.downloads, "the download")
        assert "Back end: embedded, because TorchServe needs Java 17" in server.log
        processes = server.descendants()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert_nothing_left(server, processes)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_load_prints_its_cause_last_and_exits(tiny_llama, tmp_path, backend):
    broken = shutil.copytree(tiny_llama, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes((tiny_llama / "model.safetensors").read_bytes()[:-9])
    on_vertex = backend == "embedded"
    with serve(
        broken, "--backend", backend, env={"AIP_MODE": "PREDICTION" * on_vertex}, wait=False
    ) as server:
        processes = server.descendants()
        assert server.process.wait(300) == 1
        last = server.log.splitlines()[-1]
        assert json.loads(last)["severity"] == "CRITICAL" if on_vertex else last.startswith("Error: ")
        assert "model.safetensors" in last and "Traceback" not in server.log
        assert_nothing_left(server, processes)


def test_an_archive_with_no_model_takes_the_next_variable(tiny_llama, tmp_path, monkeypatch):
    pack(Settings(), tmp_path / "model.mar", 10**9)
    monkeypatch.setenv("AIP_STORAGE_URI", str(tmp_path))
    monkeypatch.setenv("MODEL_ID", str(tiny_llama))
    assert load_service().describe()["model"] == str(tiny_llama)
    shutil.copy(tmp_path / "model.mar", tmp_path / "other.mar")
    with pytest.raises(UsageError, match=r"several archives \(model.mar, other.mar\)"):
        load_service()


def test_mistakes_get_one_line(tmp_path, monkeypatch):
    assert refusal("serve")[1].startswith("Error: no model was given")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, line = refusal("serve", tmp_path, "--port", port)
    assert code == 2 and f"cannot listen on 127.0.0.1:{port}" in line
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        code, line = refusal("predict", "a", "--url", f"127.0.0.1:{closed.getsockname()[1]}")
    assert code == 1 and "start `marula serve`" in line
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    assert "use --backend embedded" in refusal("serve", tmp_path, "--backend", "torchserve", "--port", 0)[1]


def test_the_manual_names_every_setting():
    named = set(re.findall(r"`([A-Z_]+)`", (ROOT / "docs" / "settings.md").read_text()))
    assert {variable for name in Settings.model_fields for variable in variables_of(name)} <= named


def test_quickstart_prints_an_answer_and_a_curl_line(tiny_llama, monkeypatch):
    monkeypatch.setenv("MARULA", str(MARULA))
    monkeypatch.setenv("MODEL", str(tiny_llama))
    command = [ROOT / "scripts" / "quickstart", "--port", "0", "--backend", "embedded"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert re.search(r"Answer: +\S", printed)
    assert re.search(r"curl http://127.0.0.1:\d+/predict -d", printed)
