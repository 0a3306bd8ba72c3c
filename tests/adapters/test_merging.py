"""What cannot be applied row by row is merged when it is the only adapter, and refused otherwise."""

import pytest
import torch
from peft import IA3Config, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from marula.adapters.bank import AdapterBank
from marula.adapters.merging import merge_adapter
from marula.errors import ModelError
from marula.models.loading import load
from marula.settings import Settings
from marula.tasks.base import ModelSpec
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[1, 5, 77, 200, 9]])


def loaded(base, settings, adapters):
    return load(AutoModelForCausalLM, ModelSpec(base, settings, torch.device("cpu"), torch.float32, adapters))


def merged(model, folder):
    merge_adapter(model, folder)
    return model


def assert_same_logits(model, reference):
    with torch.inference_mode():
        actual, expected = (each(input_ids=IDS, use_cache=False).logits for each in (model, reference))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"init_lora_weights": "pissa"},
        {"init_lora_weights": "olora"},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"target_parameters": ["mlp.up_proj.weight"], "target_modules": ["q_proj"]},
        {"kasa_config": {"beta": 0.001}},
        {"monteclora_config": {"num_samples": 2}},
    ],
    ids=str,
)
def test_only_a_lone_default_adapter_is_merged(options, tiny_llama, tmp_path):
    folder = tiny.lora(tiny_llama, tmp_path, **options)
    for settings, adapters in [
        (Settings(), {"named": folder}),
        (Settings(), {"default": folder, "other": folder}),
        (Settings(adapter_root="adapters"), {"default": folder}),
        (Settings(quantization="int8"), {"default": folder}),
    ]:
        each = loaded(tiny_llama, settings, adapters)
        with pytest.raises(ModelError, match=f"{next(iter(options))}.*only when merged"):
            AdapterBank(each.model, each.merged).load("default", folder)

    lone = loaded(tiny_llama, Settings(), {"default": folder})
    assert AdapterBank(lone.model, lone.merged).load("default", folder).edits == {}
    assert_same_logits(lone.model, tiny.reference_model(tiny_llama, folder))


def test_an_ordinary_adapter_is_never_merged(tiny_llama, tiny_adapters):
    model = loaded(tiny_llama, Settings(), {"default": tiny_adapters["one"]}).model
    assert_same_logits(model, tiny.reference_model(tiny_llama))


def test_other_peft_methods_merge_if_they_can(tiny_llama, tmp_path):
    ia3 = get_peft_model(tiny.reference_model(tiny_llama), IA3Config(init_ia3_weights=False))
    ia3.save_pretrained(tmp_path / "ia3")
    assert_same_logits(merged(tiny.reference_model(tiny_llama), tmp_path / "ia3"), ia3)

    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(tiny.reference_model(tiny_llama), config).save_pretrained(tmp_path / "prompt")
    with pytest.raises(ModelError, match="PROMPT_TUNING"):
        merge_adapter(tiny.reference_model(tiny_llama), tmp_path / "prompt")


@pytest.mark.parametrize(
    ("options", "stays_tied"),
    [
        ({}, True),
        ({"trainable_token_indices": [5]}, True),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["embed_tokens", "lm_head"]}, False),
        ({"target_modules": ["lm_head"]}, False),
    ],
    ids=str,
)
def test_an_embedding_and_a_head_trained_apart_survive_merging_and_saving(options, stays_tied, tmp_path):
    base = tiny.causal_lm(tmp_path / "base", tie_word_embeddings=True)
    folder = tiny.lora(base, tmp_path / "adapter", **options)
    merged(tiny.reference_model(base), folder).save_pretrained(tmp_path / "merged")
    saved = tiny.reference_model(tmp_path / "merged")
    assert saved.config.tie_word_embeddings == stays_tied
    assert_same_logits(saved, tiny.reference_model(base, folder))


@pytest.mark.parametrize(("new_name", "message"), [(None, "lacks"), ("gone.lora_A.weight", "match nothing")])
def test_merging_is_strict(new_name, message, tiny_llama, tmp_path):
    path = tiny.lora(tiny_llama, tmp_path, init_lora_weights="olora") / "adapter_model.safetensors"
    tensors = load_file(path)
    _, tensor = tensors.popitem()
    save_file(tensors | ({new_name: tensor} if new_name else {}), path)
    with pytest.raises(ModelError, match=message):
        merge_adapter(tiny.reference_model(tiny_llama), tmp_path)
