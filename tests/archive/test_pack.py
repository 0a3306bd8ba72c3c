import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import load, load_file

from marula.archive.read import archive_settings, open_archive
from marula.errors import StorageError
from marula.settings import load_settings
from marula.storage import Fetcher
from marula.weights import shard
from marula.weights.sources import resolve_sources
from tests.archive.support import CONFIG, entries, manifest_of, stub_model
from tests.fake_gcs import FakeGcs
from tests.fake_hub import FakeHub
from tests.folders import contents, marula, safetensors, write

SERVING = {"MAR-INF/MANIFEST.json", "marula_handler.py", "model-config.yaml", "marula.json"}


def sources_of(mar):
    return resolve_sources(load_settings(archive=archive_settings(open_archive(str(mar), Fetcher()))))


def test_an_archive_holds_shards_adapters_settings_and_hashes(tiny_llama, tiny_adapters, tmp_path):
    mar = tmp_path / "mon modèle.mar"
    adapters = ["--adapter", tiny_adapters["one"], "--adapter", f"two={tiny_adapters['two']}"]
    flags = ["--max-shard-size", "200kB", "--precision", "4bit", "--max-model-len", 64]
    assert marula("pack", tiny_llama, "-o", mar, *adapters, *flags) == 0

    files, manifest = entries(mar), manifest_of(mar)
    assert {each.compress_type for each in zipfile.ZipFile(mar).infolist()} == {zipfile.ZIP_STORED}
    assert manifest["settings"] == {
        "model": "model",
        "adapter": "adapters/default",
        "adapters": {"two": "adapters/two"},
        "task": "text-generation",
        "quantization": "4bit",
        "max_model_len": 64,
    }
    assert manifest["source"]["adapters"] == {"two": str(tiny_adapters["two"])}
    assert files.keys() - manifest["files"].keys() == {"marula.json", "MAR-INF/MANIFEST.json"}
    for name, listed in manifest["files"].items():
        assert listed == {"size": len(files[name]), "sha256": hashlib.sha256(files[name]).hexdigest()}
    shards = [load(content) for name, content in files.items() if name.startswith("model/model-0")]
    packed = {name: tensor for shard in shards for name, tensor in shard.items()}
    assert len(shards) > 1
    torch.testing.assert_close(packed, load_file(tiny_llama / "model.safetensors"), rtol=0, atol=0)
    assert json.loads(files["MAR-INF/MANIFEST.json"])["model"]["modelName"] == "mon-mod-le"


def test_the_same_model_gives_the_same_bytes_in_both_forms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = stub_model(tmp_path / "stub")
    assert marula("pack", model) == 0
    first = (tmp_path / "model_store/stub.mar").read_bytes()
    assert marula("pack", model) == 2

    os.utime(model / "config.json", (0, 0))
    (model / "config.json").chmod(0o700)
    monkeypatch.setenv("PRECISION_LOADING_MODE", "8bit")
    monkeypatch.setenv("FINETUNED_LORA_MODEL_PATH", "/elsewhere")
    assert marula("pack", "stub/", "--force") == 0
    assert (tmp_path / "model_store/stub.mar").read_bytes() == first
    assert marula("pack", model, "--unpacked") == 0
    assert contents(tmp_path / "model_store/stub") == entries(tmp_path / "model_store/stub.mar")


def test_one_set_of_weights_is_packed_and_nothing_private(tmp_path, capsys, monkeypatch):
    token = "hf_" + "aB" * 17
    monkeypatch.setenv("HF_TOKEN", token)
    left = ["pytorch_model.bin", "model.fp16.safetensors", "onnx/model.onnx", "optimizer.pt", "rng_state.pth"]
    left += [
        "training_args.bin",
        "checkpoint-5/model.safetensors",
        ".git/config",
        ".env",
        "token",
        "hf_token.txt",
    ]
    model = write(
        stub_model(tmp_path / "model"), dict.fromkeys(left, token.encode()) | {"pooling/config.json": b"{}"}
    )
    assert marula("pack", model, "-o", tmp_path / "a.mar") == 0

    files = entries(tmp_path / "a.mar")
    assert files.keys() - SERVING == {
        "model/config.json",
        "model/model.safetensors",
        "model/pooling/config.json",
        "model/tokenizer.json",
    }
    assert (files["model/config.json"], files["model/pooling/config.json"]) == (CONFIG, b"{}")
    assert token.encode() not in (tmp_path / "a.mar").read_bytes()
    assert "with the weights model.safetensors and not " in capsys.readouterr().out

    write(model, {"train.py": f"login('{token}')".encode()})
    assert marula("pack", model, "-o", tmp_path / "b.mar", "--include", "train.py") == 1
    message = capsys.readouterr().err
    assert "train.py" in message and token not in message
    assert not (tmp_path / "b.mar").exists()


def test_a_checkpoints_archive_is_named_after_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert marula("pack", stub_model(tmp_path / "support bot" / "checkpoint-200")) == 0
    assert os.listdir("model_store") == ["support-bot-checkpoint-200.mar"]


def test_an_adapter_alone_brings_its_base(tiny_llama, tiny_adapters, tmp_path):
    assert marula("pack", tiny_adapters["one"], "-o", tmp_path / "a.mar") == 0
    assert manifest_of(tmp_path / "a.mar")["source"] == {
        "model": str(tiny_llama),
        "adapter": str(tiny_adapters["one"]),
    }


def test_an_adapter_beside_the_weights_is_packed_once(tiny_llama, tiny_adapters, tmp_path):
    both = shutil.copytree(
        tiny_adapters["one"], shutil.copytree(tiny_llama, tmp_path / "m"), dirs_exist_ok=True
    )
    assert marula("pack", both, "-o", tmp_path / "a.mar", "--max-shard-size", "200kB") == 0
    sources = sources_of(tmp_path / "a.mar")
    assert sources.adapters == {"default": sources.model}
    assert (sources.model / "adapter_model.safetensors").exists()


def test_pickled_weights_are_packed_as_safetensors(tmp_path):
    model = write(tmp_path / "model", {"config.json": CONFIG, "tokenizer.json": b"{}"})
    torch.save({"weight": torch.arange(5)}, model / "pytorch_model.bin")
    assert marula("pack", model, "-o", tmp_path / "a.mar") == 0
    assert load(entries(tmp_path / "a.mar")["model/model.safetensors"])["weight"].tolist() == [0, 1, 2, 3, 4]
    assert sorted(os.listdir(tmp_path)) == ["a.mar", "model"]


def test_a_thin_archive_keeps_serving_what_was_packed(tmp_path, monkeypatch):
    with FakeGcs(versioning=True) as bucket, FakeHub(tmp_path / "hub") as hub:
        bucket.redirect(monkeypatch)
        hub.redirect(monkeypatch)
        commit = hub.put("org/base", stub_model(tmp_path / "base", fill=1))
        lora = write(
            tmp_path / "lora",
            {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": safetensors(8, 1)},
        )
        uri = bucket.put_folder("gs://models/lora", lora)
        assert marula("pack", "org/base", "--adapter", uri, "--thin", "-o", tmp_path / "a.mar") == 0
        assert entries(tmp_path / "a.mar").keys() == SERVING
        assert manifest_of(tmp_path / "a.mar")["settings"]["model"] == f"org/base@{commit}"

        hub.put("org/base", stub_model(tmp_path / "newer", fill=2))
        bucket.put(f"{uri}/adapter_model.safetensors", safetensors(8, 2))
        sources = sources_of(tmp_path / "a.mar")
        assert (sources.model / "model.safetensors").read_bytes() == safetensors(64, 1)
        assert contents(sources.adapters["default"]) == contents(lora)


def test_a_thin_archive_refuses_objects_that_were_replaced(tmp_path, monkeypatch):
    with FakeGcs() as bucket:
        bucket.redirect(monkeypatch)
        uri = bucket.put_folder("gs://models/replaced", stub_model(tmp_path / "base"))
        assert marula("pack", uri, "--thin", "-o", tmp_path / "a.mar") == 0
        bucket.put(f"{uri}/model.safetensors", safetensors(64, 9))
        with pytest.raises(StorageError, match="replaced"):
            sources_of(tmp_path / "a.mar")


def test_an_archive_owns_its_model_unless_it_has_none(tmp_path):
    assert marula("pack", stub_model(tmp_path / "model"), "-o", tmp_path / "full", "--unpacked") == 0
    assert marula("pack", "-o", tmp_path / "empty", "--unpacked") == 0
    environ = {"MODEL_ID": "org/other", "TASK": "seq2seq"}
    full, empty = (
        load_settings({}, archive_settings(tmp_path / name), environ) for name in ("full", "empty")
    )
    assert (full.model, full.task) == (str(tmp_path / "full/model"), "text-generation")
    assert (empty.model, empty.task) == ("org/other", "seq2seq")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["model", "--thin"], "marula push"),
        (["model", "-o", "a.zip"], "end in .mar"),
        (["model", "--unpacked", "-o", "model", "--force"], "would replace"),
        (["model", "--max-shard-size", "big"], "no size"),
        (["-o", "a.mar", "--precision", "bf16"], "needs a MODEL"),
        (["model", "--quantization", "awq"], "not quantized"),
        (["deep"], "not valid"),
        (["old.mar"], "archive already"),
        (["cut"], "cut short"),
        (["bert"], "BertModel"),
        ([], "give a MODEL"),
    ],
)
def test_mistakes_are_explained_and_leave_no_file(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    stub_model(tmp_path / "model")
    write(stub_model(tmp_path / "cut"), {"model.safetensors": safetensors(64)[:-1]})
    write(stub_model(tmp_path / "bert"), {"config.json": b'{"architectures": ["BertModel"]}'})
    write(stub_model(tmp_path / "deep"), {"a/" * 20 + "config.json": b"{}"})
    before = contents(tmp_path)
    assert marula("pack", *arguments) != 0
    assert cause in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("command", [["pack", "-o"], ["shard"]], ids=["pack", "shard"])
def test_weights_that_are_saved_over_meanwhile_are_refused(tmp_path, monkeypatch, capsys, command):
    model, read_headers = stub_model(tmp_path / "model"), shard.read_headers

    def save_over(*arguments):
        stub_model(tmp_path / "next", fill=1).joinpath("model.safetensors").replace(
            model / "model.safetensors"
        )
        return read_headers(*arguments)

    monkeypatch.setattr(shard, "read_headers", save_over)
    assert marula(command[0], model, *command[1:], tmp_path / "out.mar") == 1
    assert "changed while it was read" in capsys.readouterr().err
    assert not (tmp_path / "out.mar").exists()


DIES_HALFWAY = """
import os, signal
from marula.cli import main
from marula.weights.pieces import Range

def die(part):
    yield b"half"
    os.kill(os.getpid(), signal.SIGKILL)

whole = Range.chunks
Range.chunks = lambda part: die(part) if part.path.suffix == ".safetensors" else whole(part)
main()
"""


def test_a_killed_pack_harms_nothing_and_the_next_one_clears_up(tmp_path):
    mar = tmp_path / "store" / "a.mar"
    assert marula("pack", stub_model(tmp_path / "old"), "-o", mar) == 0
    before = mar.read_bytes()
    arguments = ["pack", stub_model(tmp_path / "new", fill=1), "-o", mar, "--force"]
    assert subprocess.run([sys.executable, "-c", DIES_HALFWAY, *arguments]).returncode == -signal.SIGKILL
    assert mar.read_bytes() == before
    assert marula(*arguments) == 0
    assert os.listdir(mar.parent) == ["a.mar"]
    assert entries(mar)["model/model.safetensors"].endswith(bytes([1]) * 64)
