"""Archives on the stock `torchserve` command. Each task answers in both dialects."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gcp_storage_emulator.server import create_server

from tests import servers, tiny, tiny_classifiers, tiny_diffusion, tiny_seq2seq
from tests.archive.support import altered, entries, leaves_a_mark
from tests.folders import marula

pytestmark = pytest.mark.torchserve

# Model Garden's name for its model selects that dialect. A route after the version selects Marula's own.
NAME = "peft_serving"
PROMPTS = tiny.prompts(3)


def in_both_dialects(mar, instances, **parameters):
    with servers.stock_torchserve(mar, NAME) as server:
        garden = server.predict(instances, **parameters)
        server.predict_route = f"/predictions/{NAME}/1.0/predict"
        return server.predict(instances, **parameters), garden


def assert_texts(mar, expected):
    native, garden = in_both_dialects(mar, PROMPTS, max_tokens=8, temperature=0)
    assert [each["text"] for each in native] == expected
    replies = zip(PROMPTS, (text.strip("\n") for text in expected), strict=True)
    assert garden == [f"Prompt:\n{prompt}\nOutput:\n{text}" for prompt, text in replies]


@pytest.fixture(scope="module")
def in_a_bucket(tiny_llama, tiny_adapters):
    """The arguments that name a model and its adapter in gcp-storage-emulator."""
    port = servers.free_port()
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket="models")
    emulator.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
            assert marula("push", tiny_llama, "gs://models/base") == 0
            assert marula("push", tiny_adapters["one"], "gs://models/lora") == 0
            yield [
                "gs://models/base",
                "--adapter",
                "gs://models/lora",
                "--precision",
                "float32",
                "--max-shard-size",
                "200kB",
            ]
    finally:
        emulator.stop()


@pytest.fixture(scope="module")
def expected_texts(tiny_llama, tiny_adapters):
    return tiny.reference_texts(tiny_llama, PROMPTS, 8, tiny_adapters["one"])


@pytest.mark.parametrize("form", [[], ["--thin"]], ids=["full", "thin"])
def test_text_generation_from_a_bucket(in_a_bucket, expected_texts, tmp_path, monkeypatch, form):
    assert marula("pack", *in_a_bucket, *form, "-o", tmp_path / "a.mar") == 0
    monkeypatch.setenv("MARULA_CACHE_DIR", str(tmp_path / "empty cache"))
    assert_texts(tmp_path / "a.mar", expected_texts)


def test_the_stock_archiver_gives_the_same_archive(in_a_bucket, expected_texts, tmp_path):
    store = tmp_path / "a store, [new]"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    command = [Path(__file__).parents[2] / "scripts" / "build_mar", "a", *in_a_bucket]
    environ = os.environ | {"MODEL_STORE": str(store), "PATH": path}
    subprocess.run(command, env=environ, check=True)
    assert subprocess.run(command, env=environ).returncode == 2
    assert os.listdir(store) == ["a.mar"]
    assert marula("pack", *in_a_bucket, "-o", tmp_path / "a.mar") == 0
    timed = {"MAR-INF/MANIFEST.json": None}
    assert entries(store / "a.mar") | timed == entries(tmp_path / "a.mar") | timed
    assert_texts((store / "a.mar").rename(tmp_path / "stock.mar"), expected_texts)


def test_seq2seq(tmp_path):
    base = tiny_seq2seq.seq2seq_lm(tmp_path / "base")
    lora = tiny_seq2seq.lora(base, tmp_path / "lora")
    assert marula("pack", lora, "--precision", "float32", "-o", tmp_path / "a.mar") == 0
    answers = tiny_seq2seq.reference_answers(base, PROMPTS, lora, max_new_tokens=8)
    assert_texts(tmp_path / "a.mar", [text for text, _ in answers])


def test_text_classification(tmp_path):
    base = tiny_classifiers.classifier(tmp_path / "base", "llama", head=False)
    trained = tiny_classifiers.classifier_lora(base, tmp_path / "lora", num_labels=3)
    assert marula("pack", tmp_path / "lora", "--precision", "float32", "-o", tmp_path / "a.mar") == 0
    expected = tiny_classifiers.reference_scores(base, [{"prompt": each} for each in PROMPTS], trained)
    native, garden = in_both_dialects(tmp_path / "a.mar", PROMPTS)
    assert [each["scores"] for each in native] == [pytest.approx(scores, abs=1e-4) for scores in expected]
    assert [f"LABEL_{index}" for index in garden] == [max(scores, key=scores.get) for scores in expected]


def test_text_to_image(tmp_path):
    base = tiny_diffusion.stable_diffusion(tmp_path / "base")
    pipeline = tiny_diffusion.lora(base, tmp_path / "lora")
    flags = ["--adapter", tmp_path / "lora", "--precision", "float32", "--max-shard-size", "100kB"]
    assert marula("pack", base, *flags, "-o", tmp_path / "a.mar") == 0
    expected = tiny_diffusion.reference_image(pipeline, "a tree", seed=3, steps=4)
    [native], [garden] = in_both_dialects(tmp_path / "a.mar", ["a tree"], seed=3, steps=4, format="png")
    for image in (native["image"], garden):
        assert np.abs(tiny_diffusion.pixels(image) - expected).max() <= 1


def test_marula_serve_runs_no_code_from_an_archive(tiny_llama, tiny_adapters, expected_texts, tmp_path):
    assert marula("pack", tiny_adapters["one"], "--precision", "float32", "-o", tmp_path / "a.mar") == 0
    code = leaves_a_mark(tmp_path / "ran")
    files = dict.fromkeys(["marula_handler.py", "sitecustomize.py", "model/__init__.py"], code)
    files["model-config.yaml"] = b"parallelType: custom\nhandler:\n  trust_remote_code: true\n"
    with servers.serve(
        altered(tmp_path / "a.mar", tmp_path / "b.mar", files), "--backend", "torchserve"
    ) as server:
        assert [
            each["text"] for each in server.predict(PROMPTS, max_tokens=8, temperature=0)
        ] == expected_texts
    assert not (tmp_path / "ran").exists()
