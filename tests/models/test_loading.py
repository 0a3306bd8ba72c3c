import codecs
import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

from marula.errors import ModelError
from marula.models import placement
from marula.quantization.base import choose_mode
from marula.tasks.loading import load_model, load_tokenizer
from tests import tiny
from tests.quantization.checkpoints import changed_copy, load, loaded, spec

IDS = torch.arange(3, 13)[None]
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "modèle de test")


def assert_same_model(folder, original):
    assert torch.equal(load(folder)(IDS).logits, tiny.reference_model(original)(IDS).logits)


def test_loads_quietly_what_transformers_loads(folder, capfd):
    model = load(folder)
    assert capfd.readouterr() == ("", "")
    result = loaded(folder)
    assert (result.lacking, result.quantization, result.merged, model.training) == ([], None, None, False)
    assert_same_model(folder, folder)


def test_a_missing_tensor_is_named(tiny_llama, tmp_path):
    with pytest.raises(ModelError, match=f"lacks these tensors: {UP}$"):
        load(changed_copy(tiny_llama, tmp_path / "copy", tensors=lambda tensors: tensors.pop(UP)))


@pytest.mark.parametrize("quantization", [None, "8bit", "4bit", "int8"])
def test_a_tensor_of_another_shape_is_named(tiny_llama, tmp_path, quantization):
    copy = changed_copy(tiny_llama, tmp_path / "copy", tensors=lambda all: all.update({UP: all[UP][:96]}))
    with pytest.raises(ModelError, match=rf"{UP} .* the shape \[96, 64\], but .* \[128, 64\]"):
        load(copy, quantization=quantization)


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, path.stat().st_size - 9)])
def test_a_shard_that_is_missing_or_cut_short_is_named(tiny_llama, tmp_path, damage):
    tiny.reference_model(tiny_llama).save_pretrained(tmp_path, max_shard_size="150KB")
    shard = next(tmp_path.glob("model-00002-*"))
    damage(shard)
    with pytest.raises(ModelError, match=shard.name):
        load(tmp_path)


def test_only_the_named_modules_may_be_lacking(folder):
    model = load_model(AutoModelForSequenceClassification, spec(folder), ["score"], num_labels=5)
    assert model.score.out_features == 5
    assert loaded(folder, AutoModelForSequenceClassification, ["score"]).lacking == ["score.weight"]
    with pytest.raises(ModelError, match=r"score\.weight"):
        load(folder, auto_class=AutoModelForSequenceClassification)


def test_a_model_for_another_task_is_refused_briefly(folder):
    with pytest.raises(ModelError, match=r"LlamaConfig.* Set the task"):
        load(folder, auto_class=AutoModelForSeq2SeqLM)


def test_bin_weights_load_only_if_they_hold_nothing_but_tensors(folder, tiny_llama):
    tensors = load_file(tiny_llama / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_same_model(folder, tiny_llama)

    torch.save(tensors | {"origin": folder}, folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match="not unpickled"):
        load(folder)


def test_weights_that_exist_only_as_a_variant_load(folder, tiny_llama):
    (folder / "model.safetensors").rename(folder / "model.fp16.safetensors")
    assert_same_model(folder, tiny_llama)


def test_an_adapter_beside_the_weights_is_left_to_the_task(folder, tiny_llama, tiny_adapters):
    shutil.copytree(tiny_adapters["one"], folder, dirs_exist_ok=True)
    assert_same_model(folder, tiny_llama)


def test_remote_code_runs_only_when_it_is_trusted(tiny_llama, tmp_path, monkeypatch):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    copy = changed_copy(tiny_llama, tmp_path / "own", lambda c: c.update(model_type="own", auto_map=classes))
    (copy / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail("it asked on the terminal"))
    with pytest.raises(ModelError, match="TRUST_REMOTE_CODE=true"):
        load(copy)
    assert type(load(copy, trust_remote_code=True)).__name__ == "OwnModel"


def test_a_config_cannot_fetch_a_kernel(tiny_llama, tmp_path):
    # Offline, so that a regression could not reach the Hub either.
    change = {"attn_implementation": "someone/some-kernel"}
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="USE_HUB_KERNELS"):
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        load(changed_copy(tiny_llama, tmp_path / "copy", lambda config: config.update(change)))


def test_an_unknown_quantization_is_not_skipped(tiny_llama, tmp_path):
    change = {"quantization_config": {"quant_method": "exl9"}}
    with pytest.raises(ModelError, match="quantized with exl9"):
        load(changed_copy(tiny_llama, tmp_path / "copy", lambda config: config.update(change)))


def test_another_quantization_goes_to_transformers_which_names_its_package(tiny_llama, tmp_path):
    change = {"quantization_config": {"quant_method": "aqlm"}}
    with pytest.raises(ModelError, match="pip install aqlm"):
        load(changed_copy(tiny_llama, tmp_path / "copy", lambda config: config.update(change)))


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "tokenizer.json"]
)
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda raw: codecs.BOM_UTF8 + raw, "starts with a byte-order mark"),
        (lambda raw: raw[:-9], "is not valid JSON"),
    ],
)
def test_a_json_file_that_transformers_cannot_read_is_named(folder, name, change, cause):
    (folder / name).write_bytes(change((folder / name).read_bytes()))
    with pytest.raises(ModelError, match=rf"\b{name} .*{cause}"):
        load(folder)
        load_tokenizer(folder, spec(folder))


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("config.json", {"hidden_act": "SILU"}, "the name 'SILU' is missing or unknown"),
        ("tokenizer_config.json", {"model_max_length": "512"}, "the tokenizer in .* cannot be loaded"),
    ],
)
def test_a_mistyped_value_is_refused_at_once(folder, name, change, cause):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_bytes()) | change))
    with pytest.raises(ModelError, match=cause):
        load(folder)
        load_tokenizer(folder, spec(folder))


def test_the_generation_config_holds(folder):
    (folder / "generation_config.json").write_bytes(
        json.dumps({"eos_token_id": [7]}, indent=1).replace("\n", "\r\n").encode()
    )
    assert load(folder).generation_config.eos_token_id == [7]


def test_a_chat_template_saved_on_windows_gives_the_same_prompt(folder):
    (folder / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(folder, spec(folder)).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "t5", "qwen2", "roberta"])
def test_a_missing_tokenizer_is_refused(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    with pytest.raises(ModelError, match="holds no tokenizer"):
        load_tokenizer(tmp_path, spec(tmp_path))


def test_a_tokenizer_that_needs_no_vocabulary_loads(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ByT5Tokenizer"}))
    assert load_tokenizer(tmp_path, spec(tmp_path))("a").input_ids == [100, 1]


def test_a_model_that_cannot_fit_is_refused_before_it_loads(tiny_llama, tmp_path):
    huge = changed_copy(tiny_llama, tmp_path / "copy", lambda config: config.update(intermediate_size=10**10))
    with pytest.raises(ModelError, match=r"the weights need 15360\.0 GB, and cpu can give"):
        load(huge)
    with pytest.raises(ModelError, match=r"the weights need 1920\.0 GB"):
        load(huge, quantization="4bit")


@pytest.mark.parametrize("quantization", ["int8", "4bit"])
def test_quantized_weights_count_as_parameters(tmp_path, quantization):
    tied = tiny.causal_lm(tmp_path, tie_word_embeddings=True)
    assert (
        load(tied, quantization=quantization).num_parameters() == tiny.reference_model(tied).num_parameters()
    )


def test_tied_weights_count_once(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny.causal_lm(tmp_path, tie_word_embeddings=True))
    assert (
        placement.weight_bytes(model, choose_mode(None, None, torch.bfloat16)) == 2 * model.num_parameters()
    )


def test_gpus_share_a_model_only_when_one_is_too_small(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(placement, "free_memory", lambda device: 20 * 10**9)
    second = torch.device("cuda", 1)

    assert placement.place(14 * 10**9, second) == {"device_map": second}
    assert placement.place(30 * 10**9, second)["max_memory"] == {0: 17 * 10**9, 1: 17 * 10**9}
    with pytest.raises(ModelError, match=r"need 38\.0 GB, and the 2 GPUs can give 34\.0 GB"):
        placement.place(38 * 10**9, second)
