import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from marula.kernels.device_matrix import DeviceMatrix
from marula.kernels.experts import DeviceExperts, PackedExperts
from marula.kernels.linear import pack_linears
from tests.kernels.expert_cases import random_case
from tests.kernels.weight_cases import QUANTIZED

SIZES = {"hidden_size": 40, "intermediate_size": 24, "moe_intermediate_size": 24, "num_experts_per_tok": 2}
COUNTS = {"num_experts": 6, "num_local_experts": 6, "n_routed_experts": 6, "n_group": 2, "topk_group": 1}
BLOCKS = {
    "mixtral": "MixtralSparseMoeBlock",
    "qwen2_moe": "Qwen2MoeSparseMoeBlock",
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "qwen3_next": "Qwen3NextSparseMoeBlock",
    "qwen3_5_moe_text": "Qwen3_5MoeSparseMoeBlock",
    "glm4_moe": "Glm4MoeMoE",
    "deepseek_v3": "DeepseekV3MoE",
    "gpt_oss": "GptOssMLP",
    "gemma4_text": "Gemma4TextExperts",
    "lfm2_moe": "Lfm2MoeSparseMoeBlock",
    "llama4_text": "Llama4TextMoe",
}


def stock_block(family, **changes):
    config, package = transformers.AutoConfig.for_model(family), family.removesuffix("_text")
    config.update(SIZES | COUNTS | {"shared_expert_intermediate_size": 8} | changes)
    config._experts_implementation = "eager"
    code = getattr(getattr(transformers.models, package), f"modeling_{package}")
    holder = nn.Sequential(getattr(code, BLOCKS[family])(config)).eval().requires_grad_(False)
    torch.manual_seed(0)
    for parameter in holder.parameters():
        # Large enough to reach gpt-oss's clamps.
        parameter.normal_(std=0.8)
    return holder


def answer(holder, x):
    if hasattr(holder[0], "experts"):
        out = holder(x[None])
        return (out[0] if isinstance(out, tuple) else out).view_as(x)
    shares, chosen = x[:, :6].topk(2)
    return holder[0](x, chosen, shares)


@pytest.mark.parametrize("family", BLOCKS)
@pytest.mark.parametrize(("weight_format", "tolerance"), [(None, 1e-5), ("int8", 0.03), ("fp8", 0.2)])
def test_a_block_answers_as_transformers(family, weight_format, tolerance):
    stock, x = stock_block(family), torch.randn(19, 40)
    packed = copy.deepcopy(stock)
    pack_linears(packed, weight_format)
    assert any(isinstance(module, PackedExperts) for module in packed.modules())
    assert all(parameter.ndim < 3 for parameter in packed.parameters())
    assert (answer(packed, x) - answer(stock, x)).norm() < tolerance * answer(stock, x).norm()


@pytest.mark.parametrize("family", BLOCKS)
def test_a_block_reads_no_value_on_the_host(family, monkeypatch):
    """Tensors on `meta` have no values, so a shape that depends on one cannot be worked out."""
    holder = stock_block(family)
    with monkeypatch.context() as patch:
        to_meta, of = (lambda each: each.to("meta")), DeviceMatrix.of
        patch.setattr("marula.kernels.cpu.matrix.PanelMatrix.of", lambda *_: None)
        patch.setattr(DeviceMatrix, "of", lambda weights, *rest: of(weights.with_rows(to_meta), *rest))
        patch.setattr("marula.kernels.stock_experts.StockExperts.agrees", lambda *_: True)
        pack_linears(holder)
    for tokens in (1, 50):
        assert answer(holder.to("meta"), torch.empty(tokens, 40, device="meta")).shape == (tokens, 40)


def test_an_unknown_gate_stays_as_it_is():
    holder = stock_block("mixtral", hidden_act="gelu")
    pack_linears(holder)
    assert type(holder[0].experts).__name__ == "MixtralExperts"


def test_experts_that_compute_something_else_stay_as_they_are():
    holder = stock_block("mixtral")
    holder[0].experts.register_forward_hook(lambda module, inputs, out: 2 * out)
    pack_linears(holder)
    assert type(holder[0].experts).__name__ == "MixtralExperts"


@pytest.mark.parametrize("format", ["float", *QUANTIZED])
@settings(max_examples=12)
@given(
    tokens=st.integers(1, 60), count=st.integers(1, 9), top_k=st.integers(1, 3), group=st.sampled_from([0, 8])
)
def test_any_routing_in_any_format(format, tokens, count, top_k, group):
    case = random_case(format, tokens, count, top_k, group)
    in_torch = DeviceExperts(*case.matrices(torch.float32), case.gate)
    for run in (PackedExperts(case.gate_up, case.down, case.gate, count, torch.float32), in_torch):
        case.check(run, torch.float32, 1e-3)
