"""`verify` fails on whatever changes what a client gets, even where a few greedy answers stay the same."""

import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from marula.adapters.bank import AdapterBank
from marula.archive.references.with_peft import apply_adapter
from marula.models import dry_run, loading
from marula.text import generation_defaults
from tests import tiny
from tests.adapters.models import CASES, CLASSES, both_classes
from tests.archive.support import altered, entries, having, pack
from tests.folders import marula

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHORT = ("--prompt", "The marula tree")
SAMPLING = {"eos_token_id": [2, 7], "do_sample": True, "temperature": 0.6, "top_p": 0.9}


@pytest.fixture(scope="module")
def source(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("source") / "model")
    (folder / "generation_config.json").write_text(json.dumps(SAMPLING))
    return folder


def scaled(adapter, folder, factor):
    path = shutil.copytree(adapter, folder) / "adapter_model.safetensors"
    save_file(
        {key: each * factor if "lora_B" in key else each + 0 for key, each in load_file(path).items()}, path
    )
    return folder


def template_without(condition):
    return tiny.CHAT_TEMPLATE.replace("in messages", f"in messages if not ({condition})")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("generation_config.json", json.dumps(SAMPLING | {"eos_token_id": 2}), "stop tokens: [2]"),
        ("generation_config.json", json.dumps(SAMPLING | {"temperature": 0.7}), "temperature: 0.7"),
        ("generation_config.json", json.dumps(SAMPLING | {"max_new_tokens": 9}), "max_new_tokens: 9"),
        ("chat_template.jinja", template_without("m.role == 'system'"), "a system turn"),
        ("chat_template.jinja", template_without("m.role == 'assistant'"), "earlier turns"),
    ],
    ids=["stop tokens", "temperature", "length", "system turn", "earlier turns"],
)
def test_other_conventions_than_the_sources_fail(file, content, cause, source, tmp_path, verify):
    (shutil.copytree(source, tmp_path / "other") / file).write_text(content)
    code, checks = verify(pack(tmp_path, tmp_path / "other"), "--against", source, *SHORT)
    assert (code, having(checks, "failed")) == (1, {"answers of base"})
    assert cause in checks["answers of base"]["detail"]


@pytest.mark.parametrize(
    ("misread", "cause"), [({}, "agreement"), ({"eos_token_id": 2}, "token 7"), ({"top_p": 0.5}, "top_p=0.9")]
)
def test_a_server_that_misreads_the_right_files_fails(misread, cause, source, tmp_path, verify, monkeypatch):
    read = generation_defaults.GenerationDefaults.__init__

    def misreading(self, config, *arguments, **options):
        vars(config).update(misread)
        read(self, config, *arguments, **options)

    monkeypatch.setattr(generation_defaults.GenerationDefaults, "__init__", misreading)
    code, checks = verify(pack(tmp_path, source), *SHORT)
    assert (code, cause in checks["answers of base"]["detail"]) == (int(bool(misread)), True)


def test_an_archive_that_lost_its_adapter_fails(tiny_llama, tiny_adapters, tmp_path, verify):
    mar = pack(tmp_path, tiny_adapters["one"])
    lost = dict.fromkeys(name for name in entries(mar) if name.startswith("adapters/"))
    code, checks = verify(altered(mar, tmp_path / "lost.mar", lost, adapter=None), *SHORT)
    assert (code, having(checks, "failed")) == (1, {"source of default"})


def test_a_merged_archive_is_compared_with_its_adapter(tiny_llama, tiny_adapters, tmp_path, verify):
    mild = scaled(tiny_adapters["one"], tmp_path / "mild", 0.01)
    assert marula("export", mild, "--merge", "-o", tmp_path / "merged") == 0
    code, checks = verify(pack(tmp_path, tmp_path / "merged"), "--against", mild, *SHORT)
    assert (code, checks["answers of base"]["status"]) == (0, "ok")
    # Within any tolerance, the base alone is not the merge.
    code, checks = verify(
        pack(tmp_path / "merged", tiny_llama), "--against", mild, "--tolerance", "9", *SHORT
    )
    assert (code, having(checks, "failed")) == (1, {"source of base", "answers of base"})
    assert "without the adapter" in checks["answers of base"]["detail"]


def test_an_adapter_that_changes_nothing_is_not_verified(tiny_adapters, tmp_path, verify):
    _, checks = verify(pack(tmp_path, scaled(tiny_adapters["one"], tmp_path / "idle", 0)), *SHORT)
    assert checks["answers of default"]["status"] == "unchecked"


@pytest.mark.parametrize("name", ["model", "adapter_model"])
def test_a_tensor_that_neither_side_reads_is_not_verified(
    name, tiny_llama, tiny_adapters, tmp_path, verify, monkeypatch
):
    model, adapter = (
        shutil.copytree(tiny_llama, tmp_path / "m"),
        shutil.copytree(tiny_adapters["two"], tmp_path / "a"),
    )
    path = (model if name == "model" else adapter) / f"{name}.safetensors"
    tensors = {key: each.clone() for key, each in load_file(path).items()}
    key = next(key for key in tensors if "q_proj" in key) + "_gain"
    save_file(tensors | {key: torch.ones(1)}, path, {"format": "pt"})
    load = AdapterBank.load
    for module in (loading, dry_run):
        monkeypatch.setattr(module, "refuse_unread", lambda *_: None)
    monkeypatch.setattr(AdapterBank, "load", lambda self, name, _: load(self, name, tiny_adapters["two"]))
    _, checks = verify(pack(tmp_path, model, "--adapter", adapter), *SHORT)
    assert checks["answers of default"]["status"] == "unchecked"
    assert "_gain" in checks["answers of default"]["detail"]


@pytest.mark.parametrize("case", ["text patterns, Llama 4", "tied tokens", "all-linear with the tower"])
def test_the_reference_applies_an_adapter_of_the_other_class(case, tmp_path):
    family, trained_on, options = copy.deepcopy(CASES[case])
    bases, ids = both_classes(tmp_path, family), torch.tensor([[1, 5, 77, 200]])
    base, auto_class = bases.pop(trained_on), CLASSES[trained_on]
    folder = tiny.lora(base, tmp_path / "lora", auto_class=auto_class, **options)
    kind, other = bases.popitem()
    model = tiny.reference_model(other, None, CLASSES[kind])
    assert apply_adapter(model, folder) == []
    expected = tiny.reference_model(base, folder, auto_class)(input_ids=ids).logits
    torch.testing.assert_close(model(input_ids=ids).logits, expected)


def test_serve_verify_and_export_agree_on_a_multimodal_base(tmp_path, verify):
    text, multimodal = both_classes(tmp_path, "qwen3_5").values()
    adapter = tiny.lora(text, tmp_path / "lora", **copy.deepcopy(CASES["text patterns"][2]))
    _, checks = verify(pack(tmp_path, multimodal, "--adapter", adapter), *SHORT)
    assert having(checks, "ok") >= {"answers of base", "answers of default"}
    assert marula("export", multimodal, "--adapter", adapter, "--merge", "-o", tmp_path / "merged") == 0
    _, checks = verify(pack(multimodal, tmp_path / "merged"), "--against", adapter, *SHORT)
    assert checks["answers of base"]["status"] == "ok"
