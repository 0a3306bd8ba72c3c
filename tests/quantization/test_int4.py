import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from marula.errors import ModelError, UsageError
from marula.kernels.linear import PackedLinear, PanelLinear
from marula.quantization.dequantize import load_dequantized
from marula.quantization.int4 import int4_linear
from tests import tiny
from tests.quantization import checkpoints
from tests.quantization.checkpoints import FIXTURES, NAMES, changed_copy, distance, load, random_weights

PROBE = "model.layers.0.self_attn.v_proj"


@given(
    outputs=st.sampled_from([1, 8, 16, 48, 64, 80, 160]),
    inputs=st.sampled_from([8, 40, 64, 96, 192, 512]),
    group_size=st.sampled_from([8, 32, 64, 128, 512]),
    rows=st.sampled_from([0, 1, 3, 17, 300]),
    act_order=st.booleans(),
    bias=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_a_layer_of_any_shape_multiplies_as_its_dense_weight(
    outputs, inputs, group_size, rows, act_order, bias, dtype
):
    weights, dense = random_weights(outputs, inputs, group_size, act_order, bias)
    layer, batch = int4_linear(weights, dtype), torch.randn(1, rows, inputs).to(dtype)
    wanted = functional.linear(batch.float(), dense, weights.bias.float() if bias else None)

    assert (layer.in_features, layer.out_features) == (inputs, outputs)
    torch.testing.assert_close(layer.dense_weight(), dense.to(dtype), rtol=0.01, atol=1e-5)
    assert layer(batch).dtype == dtype
    error = 2e-4 if dtype == torch.float32 else 0.01
    torch.testing.assert_close(layer(batch).float(), wanted, rtol=error, atol=error * inputs**0.5 / 4)


@pytest.mark.parametrize("name", NAMES)
def test_answers_as_the_tool_that_wrote_the_checkpoint(name):
    expected, model = checkpoints.expected(name), load(FIXTURES / name)
    plain = load_dequantized(AutoModelForCausalLM, FIXTURES / name, torch.float32)

    assert torch.equal(plain.get_submodule(PROBE).weight.half(), expected["weight"])
    assert type(plain.get_submodule(PROBE)) is torch.nn.Linear
    assert distance(plain(expected["input_ids"]).logits, expected["logits"]) < 0.005
    assert distance(model(expected["input_ids"]).logits, plain(expected["input_ids"]).logits) < 5e-4
    assert checkpoints.loaded(FIXTURES / name).quantization == name.split("-")[0]


@pytest.mark.parametrize("name", ["awq", "gptq"])
def test_weights_stay_four_bits(name):
    layers = [module for module in load(FIXTURES / name).modules() if isinstance(module, PanelLinear)]
    held = sum(layer.matrix.panels.nbytes for layer in layers)
    assert len(layers) == 14
    assert 8 * held / sum(layer.in_features * layer.out_features for layer in layers) < 6


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_layers_that_store_their_weight_transposed(tmp_path, method):
    source, ids = tiny.causal_lm(tmp_path / "gpt2", "gpt2"), torch.arange(3, 23)[None]
    plain = checkpoints.rounded_copy(source, tmp_path / method, method, AutoModelForCausalLM)
    assert distance(load(tmp_path / method)(ids).logits, tiny.reference_model(plain)(ids).logits) < 5e-4


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_quantized_experts_beside_plain_ones(tmp_path, method):
    source, parts = tiny.causal_lm(tmp_path / "source", "mixtral", num_local_experts=3), {}

    def round_first_block(tensors):
        for name in [name for name in tensors if ".0.block_sparse_moe.experts." in name]:
            parts[name] = checkpoints.round_to_int4(tensors[name].T, method)

    def replace_weights(tensors):
        for name, own in parts.items():
            del tensors[name]
            tensors.update({name.replace("weight", key): part for key, part in own.items()})

    plain, ids = (
        changed_copy(source, tmp_path / "plain", tensors=round_first_block),
        torch.arange(3, 23)[None],
    )
    stored = {"quantization_config": {"quant_method": method, "bits": 4, "group_size": 16}}
    folder = changed_copy(plain, tmp_path / method, lambda config: config.update(stored), replace_weights)
    assert len(parts) == 9
    assert distance(load(folder)(ids).logits, tiny.reference_model(plain)(ids).logits) < 5e-4


def test_a_classifier_can_be_built_on_a_quantized_decoder():
    loaded = checkpoints.loaded(FIXTURES / "gptq", AutoModelForSequenceClassification, ["score"])
    assert loaded.lacking == ["score.weight"]
    assert isinstance(loaded.model.get_submodule(PROBE), PackedLinear)


def test_tensor_names_may_lack_the_base_prefix(tmp_path):
    def shorten(tensors):
        for name in list(tensors):
            tensors[name.removeprefix("model.")] = tensors.pop(name)

    model = load(changed_copy(FIXTURES / "awq", tmp_path / "copy", tensors=shorten))
    assert distance(model.get_submodule(PROBE).dense_weight(), checkpoints.expected("awq")["weight"]) < 1e-3


@pytest.mark.parametrize("part", ["qweight", "qzeros", "scales", "g_idx"])
def test_a_missing_part_of_a_layer_is_named(tmp_path, part):
    folder = changed_copy(
        FIXTURES / "gptq", tmp_path / "copy", tensors=lambda all: all.pop(f"{PROBE}.{part}")
    )
    with pytest.raises(ModelError, match=f"lacks these tensors: {PROBE}.{part}"):
        load(folder)


def test_a_layer_of_the_wrong_shape_is_named(tmp_path):
    folder = changed_copy(
        FIXTURES / "awq", tmp_path / "copy", lambda config: config.update(intermediate_size=96)
    )
    with pytest.raises(ModelError, match=r"mlp\.down_proj\.qweight .* has the shape \[128, 8\]"):
        load(folder)


def test_uneven_groups_are_refused(tmp_path):
    folder = changed_copy(
        FIXTURES / "gptq", tmp_path / "copy", tensors=lambda all: all[f"{PROBE}.g_idx"][:5].fill_(1)
    )
    with pytest.raises(ModelError, match=f"{PROBE} cannot be read as gptq: its g_idx"):
        load(folder)


@pytest.mark.parametrize(("name", "change"), [("gptq", {"bits": 8}), ("awq", {"version": "gemv"})])
def test_other_layouts_go_to_transformers_which_names_its_package(tmp_path, name, change):
    folder = changed_copy(
        FIXTURES / name, tmp_path / "copy", lambda config: config["quantization_config"].update(change)
    )
    with pytest.raises(ModelError, match="pip install"):
        load(folder)


@pytest.mark.parametrize("wanted", ["gptq", "4bit", "8bit", "int8"])
def test_a_setting_that_contradicts_the_checkpoint_is_refused(wanted):
    with pytest.raises(UsageError, match=f"{wanted} contradicts the checkpoint, which is awq"):
        load(FIXTURES / "awq", quantization=wanted)


@pytest.mark.parametrize("wanted", ["awq", "gptq"])
def test_a_plain_checkpoint_is_not_taken_for_a_quantized_one(tiny_llama, wanted):
    with pytest.raises(UsageError, match="needs a checkpoint in that format"):
        load(tiny_llama, quantization=wanted)
