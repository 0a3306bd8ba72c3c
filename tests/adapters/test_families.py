"""An adapter gives PEFT's answer on the class that it was trained on, in any family."""

import copy
import functools
import json

import pytest
import torch
from safetensors.torch import save_file

from marula.adapters.bank import AdapterBank
from marula.adapters.config import adapter_to_merge, reason_to_merge
from marula.adapters.merging import merge_adapter
from marula.errors import ModelError
from marula.settings import Settings
from tests import tiny
from tests.adapters.models import CASES, CLASSES, both_classes
from tests.tiny_families import family_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = torch.tensor([[1, 5, 77, 200, 9], [1, 8, 5, 30, 4]])


@torch.inference_mode()
def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def assert_applies_and_merges(model, folder, expected):
    of_base, bank = logits(model), AdapterBank(model)
    assert (expected - of_base).abs().max() > 0.02
    if reason_to_merge(folder):
        assert adapter_to_merge(Settings(), {"default": folder}) == folder
        with pytest.raises(ModelError, match="export --merge"):
            bank.load("it", folder)
    else:
        with bank.route([(bank.load("it", folder), 1), (None, 1)]):
            assert_same(logits(model), torch.stack([expected[0], of_base[1]]))
        bank.unload("it")
    merge_adapter(model, folder)
    assert_same(logits(model), expected)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return functools.cache(lambda family: both_classes(tmp_path_factory.mktemp(family), family))


@pytest.mark.parametrize("case", CASES)
def test_an_adapter_fits_both_classes(case, bases, tmp_path):
    family, trained_on, options = copy.deepcopy(CASES[case])
    base, auto_class = bases(family)[trained_on], CLASSES[trained_on]
    folder = tiny.lora(base, tmp_path, auto_class=auto_class, **options)
    expected = logits(tiny.reference_model(base, folder, auto_class))
    for kind, served in bases(family).items():
        assert_applies_and_merges(tiny.reference_model(served, None, CLASSES[kind]), folder, expected)


def test_lora_on_fused_experts_merges_into_the_other_class(bases, tmp_path):
    text, multimodal = bases("llama4").values()
    options = {
        "target_modules": ["q_proj"],
        "target_parameters": ["model.layers.1.feed_forward.experts.down_proj"],
    }
    expected = logits(tiny.reference_model(text, tiny.lora(text, tmp_path, **options)))
    assert_applies_and_merges(
        tiny.reference_model(multimodal, None, CLASSES["multimodal"]), tmp_path, expected
    )


@pytest.mark.parametrize(
    "family", ["qwen3.5", "qwen3-next", "lfm2", "deepseek-v3", "gpt-oss", "llama4", "gemma4", "qwen3-moe"]
)
def test_all_linear(family, tmp_path):
    base = family_model(tmp_path / "base", family)
    # PEFT cannot run a LoRA on Llama 4's router.
    folder = tiny.lora(base, tmp_path / "lora", exclude_modules=["router"] if "llama4" in family else None)
    assert_applies_and_merges(tiny.reference_model(base), folder, logits(tiny.reference_model(base, folder)))


def test_lora_on_a_router_is_refused_with_the_way_out(bases, tmp_path):
    base = bases("llama4")["text"]
    model, folder = tiny.reference_model(base), tiny.lora(base, tmp_path)
    with pytest.raises(ModelError, match=r"export --merge: .*router"):
        AdapterBank(model).load("it", folder)
    merge_adapter(model, folder)
    assert_same(logits(model), logits(tiny.reference_model(base, folder).merge_and_unload()))


def test_lora_on_single_experts_from_before_they_were_fused(tmp_path):
    base = family_model(tmp_path / "base", "qwen3-moe", num_experts=4)
    trained, tensors = tiny.reference_model(base).requires_grad_(False), {}
    for number, layer in enumerate(trained.model.layers):
        for expert in range(4):
            gate, up = layer.mlp.experts.gate_up_proj[expert].chunk(2)
            weights = {"gate_proj": gate, "up_proj": up, "down_proj": layer.mlp.experts.down_proj[expert]}
            for name, weight in weights.items():
                a, b = 0.1 * torch.randn(4, weight.shape[1]), 0.1 * torch.randn(weight.shape[0], 4)
                key = f"base_model.model.model.layers.{number}.mlp.experts.{expert}.{name}"
                tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
                weight += 2 * b @ a
    (folder := tmp_path / "lora").mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": list(weights)}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    assert_applies_and_merges(tiny.reference_model(base), folder, logits(trained))
