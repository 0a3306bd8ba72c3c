import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from marula.errors import ModelError, UsageError
from tests import tiny
from tests.quantization.checkpoints import changed_copy, distance, load, loaded

PROBE = "model.layers.0.mlp.up_proj"
IDS = torch.arange(3, 43).view(2, 20)
SAVED = {
    "8bit": {"load_in_8bit": True, "llm_int8_threshold": 1.0},
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": True},
}


@pytest.fixture(scope="module", params=SAVED)
def saved(request, tiny_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    config = BitsAndBytesConfig(**SAVED[request.param])
    AutoModelForCausalLM.from_pretrained(tiny_llama, quantization_config=config).save_pretrained(folder)
    return request.param, folder


def test_a_saved_checkpoint_answers_as_in_transformers_and_alike_in_any_batch(saved):
    mode, folder = saved
    model, reference = load(folder), AutoModelForCausalLM.from_pretrained(folder)
    for layer in reference.modules():
        if hasattr(layer, "state"):
            # Every input is an outlier.
            layer.state.threshold = 1e-6

    assert loaded(folder).quantization == mode
    assert distance(model(IDS).logits, reference(IDS).logits) < (1e-3 if mode == "8bit" else 0.01)
    assert distance(model(IDS).logits[:1], model(IDS[:1]).logits) < 1e-4


def test_one_large_input_costs_the_others_no_precision(tiny_llama):
    layer, x = load(tiny_llama, quantization="8bit").get_submodule(PROBE), torch.randn(3, 64)
    outlier = torch.zeros(3, 64).index_fill_(1, torch.tensor([5]), 100.0)
    assert distance(layer(x + outlier) - layer(outlier), layer(x)) < 0.005


def test_the_other_width_contradicts_a_saved_checkpoint(saved):
    mode, folder = saved
    with pytest.raises(UsageError, match=f"contradicts the checkpoint, which is {mode}"):
        load(folder, quantization="4bit" if mode == "8bit" else "8bit")


def test_a_saved_layer_without_its_scales_is_refused(saved, tmp_path):
    def drop_scales(tensors):
        for name in [name for name in tensors if name.startswith(PROBE) and name != f"{PROBE}.weight"]:
            del tensors[name]

    with pytest.raises(ModelError, match=PROBE):
        load(changed_copy(saved[1], tmp_path / "copy", tensors=drop_scales))


@pytest.mark.parametrize(("mode", "error"), [("8bit", 0.01), ("4bit", 0.12), ("int8", 0.01)])
def test_layers_give_their_dense_weight_before_and_after_use(tiny_llama, mode, error):
    model = load(tiny_llama, quantization=mode)
    before = model.get_submodule(PROBE).dense_weight()
    model(IDS)
    assert 0 < distance(before, tiny.reference_model(tiny_llama).get_submodule(PROBE).weight) < error
    assert torch.equal(before, model.get_submodule(PROBE).dense_weight())


def test_the_missing_package_is_named(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(UsageError, match="pip install bitsandbytes"):
        load(tiny_llama, quantization="4bit")
