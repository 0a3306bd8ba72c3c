"""An adapter that would not answer as it was trained is refused, with the cause, and changes nothing."""

import datetime
import json
import shutil

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from marula.adapters import config
from marula.adapters.bank import AdapterBank
from marula.errors import ModelError
from tests import tiny

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def folder(tiny_adapters, tmp_path):
    return shutil.copytree(tiny_adapters["two"], tmp_path / "adapter")


@pytest.fixture(scope="module")
def refusal(tiny_llama, tiny_adapters):
    bank = AdapterBank(tiny.reference_model(tiny_llama))
    before = bank.load("it", tiny_adapters["one"])

    def refusal(folder):
        with pytest.raises(ModelError) as caught:
            bank.load("it", folder)
        assert list(bank) == [before]
        return str(caught.value)

    return refusal


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {k.replace("layers", "h"): v for k, v in t.items()}, "model.h.0.self_attn.q_proj"),
        (lambda t: {k.replace(".1.", ".7."): v for k, v in t.items()}, "model.layers.7.self_attn.q_proj"),
        (lambda t: {k: v for k, v in t.items() if ".1." not in k}, "model.layers.1.self_attn.q_proj"),
        (lambda t: {k: v for k, v in t.items() if k != f"{QUERY}.lora_B.weight"}, "0.self_attn.q_proj"),
        (lambda t: t | {"base_model.model.score.weight": torch.ones(2, 64)}, "score.weight"),
        (lambda t: t | {"base_model.model.model.norm.weight": torch.ones(3)}, "model's is [64]"),
        (lambda t: t | {"base_model.model.lm_head.weight": torch.ones(400, 64)}, "adds tokens to lm_head"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": torch.ones(8, 32)}, "[8, 32]"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": torch.ones(0)}, "[0]"),
        (lambda t: t | {f"{QUERY}.lora_A.weight": torch.full((8, 64), torch.nan)}, "NaN"),
        (lambda t: {k.replace("self_attn", "mlp.experts.0"): v for k, v in t.items()}, "single experts"),
        (lambda t: {}, "no named tensors"),
    ],
)
def test_tensors_that_do_not_fit(change, message, folder, refusal):
    path = folder / "adapter_model.safetensors"
    save_file(change(load_file(path)), path)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_tomorrows_lora": True, "peft_version": "0.99.1.dev0@abc"}, "use_tomorrows_lora"),
        ({"alora_invocation_tokens": [4, 5]}, "alora_invocation_tokens"),
        ({"r": 4}, "[4, 64]"),
        ({"r": "many"}, "r: Input should be a valid integer"),
        ({"rank_pattern": {"q_proj": "many"}}, "rank_pattern"),
        ({"use_dora": True}, "magnitude"),
        ({"target_modules": ["q_proj"]}, "does not target: model.layers.0.self_attn.v_proj"),
        ({"target_modules": "(q"}, "not a regular expression"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"peft_type": None}, "peft_type"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit(change, message, folder, refusal):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in refusal(folder)


@pytest.mark.parametrize("version", [None, "0.18.0", "0.22.0"])
def test_a_trainers_own_notes_change_nothing(version, folder, tiny_llama):
    bank, path = AdapterBank(tiny.reference_model(tiny_llama)), folder / "adapter_config.json"
    plain = bank.load("plain", folder).edits
    notes = {"unsloth_training_method": "lora", "revision": 3, "peft_version": version}
    path.write_text(json.dumps(json.loads(path.read_text()) | notes))
    noted = bank.load("noted", folder).edits
    assert all(torch.equal(noted[module].low_rank.b, edit.low_rank.b) for module, edit in plain.items())


@pytest.mark.parametrize("start", ["_orig_mod.base_model.model.", "base_model.model._orig_mod."])
def test_the_names_of_a_compiled_model_change_nothing(start, folder, tiny_llama):
    bank, path = AdapterBank(tiny.reference_model(tiny_llama)), folder / "adapter_model.safetensors"
    plain = bank.load("plain", folder).edits
    tensors = {key.replace("base_model.model.", start): each.clone() for key, each in load_file(path).items()}
    save_file(tensors, path)
    compiled = bank.load("compiled", folder).edits
    assert all(torch.equal(compiled[module].low_rank.b, edit.low_rank.b) for module, edit in plain.items())


def test_every_option_of_the_known_peft_is_accounted_for():
    """An option that no list names would pass for a trainer's note."""
    lists = (config._INERT_OPTIONS, config._OPTIONS_TO_MERGE, config._UNSUPPORTED_OPTIONS)
    assert set(LoraConfig().to_dict()) <= set(config.AdapterConfig.model_fields).union(*lists)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_a_file_that_is_cut_short_or_missing(name, folder, refusal):
    (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    assert name in refusal(folder)
    (folder / name).unlink()
    assert name in refusal(folder)


def test_a_bin_file_is_never_unpickled(folder, refusal):
    (folder / "adapter_model.safetensors").unlink()
    torch.save({"when": datetime.date(2020, 1, 1)}, folder / "adapter_model.bin")
    assert "objects other than tensors" in refusal(folder)
