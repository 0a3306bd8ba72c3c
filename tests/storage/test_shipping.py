"""The one rule for which files leave the machine."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

from marula.storage import FolderSource, secrets, selection
from marula.storage.shipping import is_read_by_loaders, model_files
from tests.archive.support import entries, stub_model
from tests.fake_gcs import FakeGcs
from tests.folders import contents, marula, safetensors, write

TOKEN = "hf_" + "aB" * 17
READ = """generation_config.json tokenizer.json tokenizer.model tokenizer_config.json vocab.json merges.txt
    processor_config.json preprocessor_config.json video_preprocessor_config.json chat_template.jinja
    chat_template.json additional_chat_templates/tools.jinja qformer_tokenizer/vocab.txt LICENSE README.md"""
PRIVATE = """training_data.json predictions.json all_results.json train_config.json sft.py config.yaml
    notes.md outputs.txt vocab_stats.json tokenizer_corpus.txt license_key.json eval/README.md
    preds/logits.pt x.csv"""


def named(names):
    return dict.fromkeys(names.split(), b"{}")


@pytest.fixture(params=["pack", "pack from a bucket", "push", "shard"])
def ship(request, tmp_path):
    """The files that a command ships of a folder, or None if it refuses."""

    def run(folder, *options):
        if request.param == "push":
            failed = marula("push", folder, "gs://bucket/m", *options)
            files = {uri.removeprefix("gs://bucket/m/"): each.content for uri, each in gcs.objects.items()}
        elif request.param == "shard":
            failed, files = marula("shard", folder, tmp_path / "out", *options), contents(tmp_path / "out")
        else:
            source = folder if request.param == "pack" else gcs.put_folder("gs://bucket/m", folder)
            failed = marula("pack", source, "-o", tmp_path / "a.mar", *options)
            held = entries(tmp_path / "a.mar") if (tmp_path / "a.mar").exists() else {}
            files = {name[6:]: content for name, content in held.items() if name.startswith("model/")}
        assert not (failed and files)
        return None if failed else files

    with FakeGcs() as gcs:
        gcs.buckets.add("bucket")
        yield run


def test_only_what_loaders_read_is_shipped(ship, tmp_path):
    folder = write(stub_model(tmp_path / "model"), named(READ) | named(PRIVATE))
    assert ship(folder).keys() == {"config.json", "model.safetensors", *READ.split()}


def test_include_adds_files_as_they_are(ship, tmp_path, capsys):
    extra = {"x.csv": b"a,b", "data/deep/labels.json": b"[]", "calibration.pt": b"no weights"}
    folder = write(stub_model(tmp_path / "model"), extra | {"notes.md": b""})
    assert ship(folder, "--include", "*.tsv") is None
    assert "'*.tsv' matches no file" in capsys.readouterr().err
    files = ship(folder, "--include", "*.csv", "--include", "./data/", "--include", "calibration.pt")
    assert files == extra | {
        name: files[name] for name in ("config.json", "tokenizer.json", "model.safetensors")
    }


@pytest.mark.parametrize("place", ["model.safetensors", "tokenizer_config.json"])
def test_a_secret_stops_the_shipment(ship, tmp_path, capsys, monkeypatch, place):
    monkeypatch.setattr(secrets, "_CHUNK", 2048)
    tensor = {"weight": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}
    text = json.dumps(tensor | {"__metadata__": {"notes": " " * 1950 + TOKEN}}).encode()
    content = len(text).to_bytes(8, "little") + text + b"0" if place == "model.safetensors" else text
    assert ship(write(stub_model(tmp_path / "model"), {place: content})) is None
    message = capsys.readouterr().err
    assert place in message and TOKEN not in message


def test_every_file_that_a_tokenizer_of_transformers_names_is_kept():
    names = set()
    for path in Path(find_spec("transformers").origin).parent.rglob("tokenization_*.py"):
        for listed in re.findall(r"^VOCAB_FILES_NAMES\b.*?= \{(.*?)\}", path.read_text(), re.M | re.S):
            names.update(re.findall(r': "(.+?)"', listed))
    assert len(names) > 20
    assert set(filter(is_read_by_loaders, selection.choose(names))) == names


REMOTE_CODE = {
    "config.json": {"auto_map": {"AutoModel": "org/origin--modeling_new.NewModel"}},
    "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_new.NewTokenizer", None]}},
    "modeling_new.py": b"from .layers import Block\nfrom . import (\n  rope,\n)\n# See 'train.py'",
    "layers.py": b"def f():\n    from .kernels.fused import run",
    "rope.py": b"",
    "kernels/fused.py": b"from ..rope import *",
    "tokenization_new.py": b"FILES = {'vocab_file': 'ice_text.model'}",
    "ice_text.model": b"",
    "model.safetensors": safetensors(),
}
SENTENCE_TRANSFORMER = {
    "modules.json": [{"path": "", "type": "custom_st.Transformer"}, {"path": "2_Dense", "type": "a.b.Dense"}],
    **named("config.json sentence_bert_config.json config_sentence_transformers.json 1_Pooling/config.json"),
    **named("2_Dense/config.json 2_Dense/model.safetensors model.safetensors custom_st.py"),
}
PIPELINE = {
    "model_index.json": {"unet": ["my_unet", "MyUNet"], "scheduler": ["a", "B"], "tokenizer_2": ["a", "B"]},
    **named("unet/config.json unet/diffusion_pytorch_model.safetensors unet/my_unet.py LICENSE.md"),
    **named("scheduler/scheduler_config.json tokenizer_2/spiece.model"),
}
QUANTIZED = named("config.json hf_quant_config.json quantize_config.json quant_config.json model.safetensors")
ADAPTER_ROOT = named("a/adapter_config.json a/adapter_model.bin a/README.md styles/ink.safetensors")


@pytest.mark.parametrize("files", [REMOTE_CODE, SENTENCE_TRANSFORMER, PIPELINE, QUANTIZED, ADAPTER_ROOT])
def test_each_kind_of_model_is_kept_whole(tmp_path, files):
    encoded = {
        name: each if type(each) is bytes else json.dumps(each).encode() for name, each in files.items()
    }
    folder = write(tmp_path, encoded | named(PRIVATE) | named("train.py samples/latents.pt"))
    assert model_files(FolderSource(folder)) == files.keys()


def test_push_takes_the_archives_of_a_folder_and_all_of_an_unpacked_one(tmp_path):
    model = write(stub_model(tmp_path / "model"), {"x.csv": b""})
    store = write(tmp_path / "store", {"a.mar": b"zip", "notes.md": b""})
    assert marula("pack", model, "-o", tmp_path / "open", "--unpacked", "--include", "x.csv") == 0
    with FakeGcs() as gcs:
        gcs.buckets.add("b")
        assert marula("push", store, "gs://b") == marula("push", tmp_path / "open", "gs://b/open") == 0
    assert {uri[7:] for uri in gcs.objects} == {"a.mar", *(f"open/{n}" for n in contents(tmp_path / "open"))}
