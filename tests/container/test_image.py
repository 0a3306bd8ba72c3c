"""Runs the built CPU image. It is too slow for CI: scripts/try_image builds the image and names it here."""

import contextlib
import json
import os
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from marula.cli import main
from marula.storage.push import push
from tests import tiny
from tests.servers import Server, events_of, free_port

IMAGE = os.environ.get("MARULA_TEST_IMAGE")
pytestmark = pytest.mark.skipif(not IMAGE, reason="scripts/try_image runs these")

PROMPT = "The marula tree"
ROUTE = "/v1/endpoints/12/deployedModels/34"


def buildah(*arguments):
    return subprocess.run(
        ["buildah", *arguments], check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


@pytest.fixture(scope="module")
def container():
    name = buildah("from", "--pull-never", IMAGE)
    buildah("run", name, "touch", "/tmp/made")
    yield name
    buildah("rm", name)


@pytest.fixture(scope="module")
def emulator(tiny_llama, tiny_adapters, tmp_path_factory):
    """The address of gcp-storage-emulator, which holds a model, an adapter and an archive of both."""
    from gcp_storage_emulator.server import create_server

    port, mar = free_port(), tmp_path_factory.mktemp("store") / "model.mar"
    with pytest.raises(SystemExit, match="0"):
        main(["pack", str(tiny_llama), "--adapter", str(tiny_adapters["one"]), "-o", str(mar)])
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="models")
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        for path, place in ((tiny_llama, "folder"), (tiny_adapters["one"], "lora"), (mar, "archive/")):
            push(path, f"gs://models/{place}")
        yield os.environ["STORAGE_EMULATOR_HOST"]
    server.stop()


@contextlib.contextmanager
def start(container, emulator, **variables):
    """Run the image's own entry point and command, as its own user."""
    config = json.loads(buildah("inspect", "--type", "image", IMAGE))["OCIv1"]["config"]
    variables |= {"STORAGE_EMULATOR_HOST": emulator, "NO_GCE_CHECK": "true", "HF_HUB_OFFLINE": 1}
    # The reference is float32, and `auto` is bfloat16 on some CPUs.
    variables |= {"MARULA_PRECISION": "float32"}
    command = ["buildah", "run", *(f"--env={name}={value}" for name, value in variables.items()), container]
    with tempfile.TemporaryDirectory() as folder:
        server = Server([*command, *config["Entrypoint"], *config["Cmd"]], Path(folder))
        server.url = f"http://127.0.0.1:{variables.get('AIP_HTTP_PORT', 7080)}"
        try:
            yield server
        finally:
            if server.process.poll() is None:
                init_of(server).terminate()
                server.process.wait(60)


def init_of(server):
    (tini,) = [each for each in server.descendants() if each.name() == "tini"]
    return tini


@pytest.mark.parametrize("prefix", ["folder", "archive"])
def test_it_answers_on_vertex_routes_and_drains(container, emulator, tiny_llama, tiny_adapters, prefix):
    variables = {
        "AIP_MODE": "PREDICTION",
        "AIP_HTTP_PORT": free_port(),
        "AIP_HEALTH_ROUTE": ROUTE,
        "AIP_PREDICT_ROUTE": f"{ROUTE}:predict",
        "AIP_STORAGE_URI": f"gs://models/{prefix}",
        "MARULA_DRAIN_TIMEOUT": 300,
    }
    expected = tiny.reference_texts(
        tiny_llama, [PROMPT], 12, tiny_adapters["one"] if prefix == "archive" else None
    )
    with start(container, emulator, **variables) as server:
        server.predict_route = variables["AIP_PREDICT_ROUTE"]
        server.wait_until(lambda: server.answers(ROUTE), "it was healthy")
        assert [each["text"] for each in server.predict([PROMPT], max_tokens=12, temperature=0)] == expected
        assert f"0.0.0.0:{variables['AIP_HTTP_PORT']}" in server.log

        inside = init_of(server).children(recursive=True)
        assert "java" in [each.name() for each in inside]
        assert {each.uids().real for each in inside} == {10001}
        events = events_of(server.stream([PROMPT] * 100, max_tokens=400, ignore_eos=True))
        next(events)
        init_of(server).terminate()
        server.wait_until(lambda: server.get(ROUTE).status_code == 503, "it drained")
        lengths = [each["prediction"]["completion_tokens"] for each in events if "prediction" in each]
        assert lengths == [400] * 100
        assert server.process.wait(60) == 0
        # Under chroot there is no namespace to end, so a killed worker may wait a moment to be reaped.
        assert not [each for each in inside if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def test_it_stands_in_for_model_gardens_container(container, emulator, tiny_llama, tiny_adapters):
    variables = {
        "AIP_STORAGE_URI": "",
        "BASE_MODEL_ID": "gs://models/folder",
        "FINETUNED_LORA_MODEL_PATH": "gs://models/lora",
        "TASK": "causal-language-modeling-lora",
        "PRECISION_LOADING_MODE": "float32",
    }
    output = tiny.reference_texts(tiny_llama, [PROMPT], 12, tiny_adapters["one"])[0].strip("\n")
    with start(container, emulator, **variables) as server:
        server.predict_route = "/predictions/peft_serving"
        server.wait_until(lambda: server.answers("/ping"), "it was healthy")
        reply = server.predict([{"prompt": PROMPT, "max_tokens": 12, "top_k": 1}])
        assert reply == [f"Prompt:\n{PROMPT}\nOutput:\n{output}"]


def test_a_failed_load_is_the_last_log_line(container, emulator):
    variables = {
        "AIP_MODE": "PREDICTION",
        "AIP_HTTP_PORT": free_port(),
        "AIP_STORAGE_URI": "gs://models/none",
    }
    with start(container, emulator, **variables) as server:
        assert server.process.wait(300) != 0
        last = json.loads([line for line in server.log.splitlines() if line.startswith("{")][-1])
        assert (last["severity"], "gs://models/none holds no files" in last["message"]) == ("CRITICAL", True)


def test_it_has_compiled_kernels_and_no_compiler(container):
    def shell(script):
        return buildah("run", container, "sh", "-c", script)

    assert shell("for tool in cc gcc clang c++ javac; do command -v $tool; done; true") == ""
    assert shell('find "$NUMBA_CACHE_DIR" -name "*.nbc" -writable')
    # The servers of the other tests found every kernel compiled.
    assert shell('find "$NUMBA_CACHE_DIR" -name "*.nbc" -newer /tmp/made') == ""
    assert shell("find /opt/marula -writable ! -type l | head") == ""
