import shutil
import subprocess
import sys

import pytest

from marula.errors import UsageError
from marula.settings import Settings
from marula.weights.sources import name_base, resolve_sources
from tests.fake_hub import FakeHub


@pytest.mark.parametrize("setting", ["model", "adapter"])
def test_an_adapter_alone_finds_its_base(setting, tiny_llama, tiny_adapters):
    settings = Settings(**{setting: str(tiny_adapters["one"])})
    sources = resolve_sources(settings)
    assert (sources.model, sources.adapters) == (tiny_llama, {"default": tiny_adapters["one"]})
    assert sources.settings == name_base(settings)
    assert resolve_sources(sources.settings) == sources


def test_named_adapters_must_agree_on_their_base(tiny_llama, tiny_adapters, save_adapter, tmp_path):
    adapters = {name: str(folder) for name, folder in tiny_adapters.items()}
    assert name_base(Settings(adapters=adapters)).model == str(tiny_llama)
    adapters["odd"] = save_adapter(tmp_path / "odd", "", base_model_name_or_path="org/other")
    with pytest.raises(UsageError, match="different bases"):
        name_base(Settings(adapters=adapters))
    assert name_base(Settings(model=str(tiny_llama), adapters=adapters)).model == str(tiny_llama)


def test_a_revision_applies_if_the_hub_base_has_it(tiny_llama, save_adapter, tmp_path, monkeypatch):
    with FakeHub(tmp_path / "hub") as hub:
        hub.redirect(monkeypatch)
        for revision in ("main", "v2"):
            hub.put("org/base", {"config.json": b"{}", "model.safetensors": revision.encode()}, revision)
        for base, revision, expected in [
            ("org/base", "v2", "org/base@v2"),
            (str(tiny_llama), "v2", str(tiny_llama)),
            *(("org/base", note, "org/base") for note in ("unsloth", "my first run", 3)),
            ("org/base", "a" * 40, f"org/base@{'a' * 40}"),
        ]:
            adapter = save_adapter(tmp_path / "adapter", "", base_model_name_or_path=base, revision=revision)
            assert name_base(Settings(model=adapter)).model == expected


def test_a_config_beside_an_adapter_is_no_model_but_weights_are(tiny_llama, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["one"], tmp_path / "both")
    shutil.copy(tiny_llama / "config.json", folder)
    assert resolve_sources(Settings(model=str(folder))).model == tiny_llama
    shutil.copy(tiny_llama / "model.safetensors", folder)
    sources = resolve_sources(Settings(model=str(folder)))
    assert (sources.model, sources.adapters) == (folder, {"default": folder})


def test_each_mistake_has_its_remedy(save_adapter, tmp_path):
    moved = save_adapter(tmp_path / "moved", "", base_model_name_or_path="/training/machine/base")
    nameless = save_adapter(tmp_path / "nameless", "")
    for settings, message in [
        ({}, "MODEL_ID"),
        ({"model": moved}, r"(?s)/training/machine/base.*give it as MODEL"),
        ({"adapter": nameless}, "does not name its base"),
        ({"model": moved, "adapter": nameless}, "two default ones"),
    ]:
        with pytest.raises(UsageError, match=message):
            resolve_sources(Settings(**settings))


def test_importing_the_runtime_leaves_the_slow_libraries_for_later():
    code = "import sys, marula.runtime; print(*{'torch', 'transformers', 'peft'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
