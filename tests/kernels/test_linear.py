import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from marula.kernels.cpu.matrix import PanelMatrix
from marula.kernels.linear import OneDnnLinear, PackedLinear, join_linears, pack_linears, repacked_linear
from marula.kernels.memory import weights_end_to_end
from marula.torch_internals import onednn_has_bfloat16
from tests.kernels.weight_cases import QUANTIZED, random_weights

sizes = {"rows": st.integers(0, 40), "outputs": st.integers(1, 100), "seed": st.integers(0, 99)}


def drift(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected).norm() / expected.norm().clamp(min=1e-6))


@pytest.fixture(autouse=True, scope="module")
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@given(inputs=st.integers(1, 150), **sizes)
def test_float_gemm_is_exact(dtype, rows, inputs, outputs, seed):
    torch.manual_seed(seed)
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs).to(dtype)
    x = torch.randn(rows, inputs).to(dtype)
    expected = x.double() @ weight.double().T + bias
    matrix = PanelMatrix.of_floats(weight, bias, bfloat16_inputs=seed % 2)
    assert drift(matrix(x), expected) < 1e-5
    assert torch.equal(matrix.unpack(), weight.float())


@given(inputs=st.integers(1, 1200), **sizes)
def test_int8_gemm_is_exact_on_weights_that_fit(rows, inputs, outputs, seed):
    torch.manual_seed(seed)
    weight = torch.randint(-127, 128, (outputs, inputs)).float()
    weight[:, ::32] = 127
    weight *= torch.rand(outputs, 1)
    x = torch.randn(rows, inputs)
    matrix = PanelMatrix.of_int8(weight, None)
    assert drift(matrix(x), x.double() @ weight.double().T) < 2e-3
    torch.testing.assert_close(matrix.unpack(), weight)


def test_int8_sums_do_not_overflow():
    assert PanelMatrix.of_int8(torch.ones(4, 4096), None)(torch.ones(1, 4096)).tolist() == [
        pytest.approx([4096] * 4)
    ]


@given(group=st.sampled_from([4, 32, 128, 1024]), groups=st.integers(1, 3), **sizes)
def test_int4_gemm_equals_the_dequantized_one(rows, group, groups, outputs, seed):
    torch.manual_seed(seed)
    codes = torch.randint(0, 16, (outputs, group * groups), dtype=torch.uint8)
    scales, zeros = torch.rand(outputs, groups).half(), torch.randint(0, 17, (outputs, groups))
    weight = (codes - zeros.repeat_interleave(group, 1)) * scales.double().repeat_interleave(group, 1)
    x, bias = torch.randn(rows, group * groups), torch.randn(outputs)
    assert (
        drift(PanelMatrix.of_int4(codes, scales, zeros, group, bias)(x), x.double() @ weight.T + bias) < 2e-3
    )
    assert torch.equal(PanelMatrix.of_int4(codes, scales, zeros, group, bias).unpack(), weight.float())


@pytest.mark.parametrize("format", QUANTIZED)
@given(inputs=st.sampled_from([2, 40, 64, 192, 1100]), group=st.sampled_from([0, 6, 32, 128]), **sizes)
def test_a_layer_of_any_format_and_shape_loses_nothing(format, inputs, group, rows, outputs, seed):
    weights, dense = random_weights(format, outputs, inputs, group, bias=seed % 2)
    layer, x = repacked_linear(weights, torch.float32), torch.randn(rows, inputs)
    assert drift(layer(x), x.double() @ dense.T + (weights.bias if seed % 2 else 0)) < 2e-3
    torch.testing.assert_close(layer.dense_weight(), dense.float())


@pytest.mark.parametrize("pack", [PanelMatrix.of_floats, PanelMatrix.of_int8])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_broken_row_stays_broken_and_harms_no_other(pack, poison):
    x = torch.randn(3, 64)
    x[1, 5] = poison
    assert pack(torch.randn(20, 64), None)(x).isfinite().any(1).tolist() == [True, False, True]


def test_float32_weights_from_a_bfloat16_checkpoint_take_half_the_memory():
    weight = torch.randn(64, 256)
    wide, narrow = (PanelMatrix.of_floats(each, None) for each in (weight, weight.bfloat16().float()))
    assert narrow.panels.nbytes < 0.51 * wide.panels.nbytes


def test_packing_keeps_the_answers_of_code_that_reads_a_weight():
    plain = nn.TransformerEncoderLayer(32, 4, 48, dropout=0, batch_first=True).eval().requires_grad_(False)
    packed, x = copy.deepcopy(plain), torch.randn(2, 5, 32)
    pack_linears(packed)
    assert isinstance(packed.linear1, PackedLinear)
    torch.testing.assert_close(packed(x), plain(x))
    torch.testing.assert_close(packed.linear1.dense_weight(), plain.linear1.weight)


@pytest.mark.parametrize("widths", [(64, 32, 32), (5, 64), (40, 7, 33)])
def test_joined_layers_answer_side_by_side_and_still_work_alone(widths):
    layers, x = nn.ModuleList(nn.Linear(24, width) for width in widths), torch.randn(7, 24)
    expected = torch.cat([layer(x) for layer in layers], dim=1)
    pack_linears(layers)
    joined = join_linears(list(layers))
    assert isinstance(joined, PanelMatrix)
    torch.testing.assert_close(joined(x), expected)
    torch.testing.assert_close(torch.cat([layer(x) for layer in layers], dim=1), expected)


def test_neighbours_join_with_no_copy_and_no_later_join_spoils_an_earlier_one():
    layers, x = nn.ModuleList(nn.Linear(96, 64) for _ in range(4)), torch.randn(7, 96)
    alone = [layer(x) for layer in layers]
    with weights_end_to_end():
        pack_linears(layers)
    first = layers[0].matrix.panels.data_ptr()
    joins = {order: join_linears([layers[each] for each in order]) for order in ((0, 1), (3, 1), (2, 0, 3))}
    assert joins[0, 1].panels.data_ptr() == first
    for order, joined in joins.items():
        torch.testing.assert_close(joined(x), torch.cat([alone[each] for each in order], dim=1))


@pytest.mark.skipif(not onednn_has_bfloat16(), reason="oneDNN has no bfloat16 here")
def test_onednn_layer():
    weight, bias, x = (torch.randn(shape).bfloat16() for shape in ((70, 96), (70,), (2, 3, 96)))
    assert drift(OneDnnLinear(weight, bias)(x), x.double() @ weight.double().T + bias) < 1e-2
    assert torch.equal(OneDnnLinear(weight, bias).dense_weight(), weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [7, 8, 30])
def test_rows_that_would_share_a_cache_set(dtype, rows):
    weight, x = torch.randn(40, 2048).to(dtype), torch.randn(rows, 2048).to(dtype)
    assert drift(PanelMatrix.of_floats(weight, None, True)(x), x.double() @ weight.double().T) < 1e-5
