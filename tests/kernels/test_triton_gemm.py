"""The Triton GEMMs: on a GPU if there is one, and otherwise in Triton's interpreter."""

from functools import partial

import pytest
import torch

from marula.kernels.device_gemm import rows_to_fp8
from marula.kernels.device_matrix import DeviceMatrix
from marula.kernels.linear import DeviceLinear, join_linears
from tests.kernels.expert_cases import random_case
from tests.kernels.row_cases import assert_near
from tests.kernels.weight_cases import QUANTIZED, random_weights

gemm = pytest.importorskip("marula.kernels.cuda.gemm")
experts = pytest.importorskip("marula.kernels.cuda.experts")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
def test_gemv(dtype):
    x, weight, bias = (torch.randn(shape, device=DEVICE).to(dtype) for shape in ((1, 2100), (9, 2100), (9,)))
    assert_near(gemm.gemv(x, weight, bias), x.double() @ weight.double().T + bias)


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize(
    ("rows", "group", "splits", "dtype"), [(1, 0, 2, HALF), (19, 32, 1, torch.float32), (5, 256, 4, HALF)]
)
def test_gemm(format, rows, group, splits, dtype):
    weights, dense = random_weights(format, 37, 296, group, True, DEVICE)
    matrix, x = DeviceMatrix.of(weights, dtype), torch.randn(rows, 296, device=DEVICE).to(dtype)
    found = gemm.gemm(x, None, matrix, gemm.Tiling.fitted(16, 32, 128, matrix), splits)
    assert_near(found, x.double() @ dense.T + weights.bias)
    assert_near(gemm.dequantize(matrix, dtype), dense)


def test_fp8_weights_on_a_card_without_that_type(monkeypatch):
    limits = gemm.device_limits(torch.device(DEVICE))._replace(capability=(8, 0))
    monkeypatch.setattr(gemm, "device_limits", lambda device: limits)
    weights, dense = random_weights("fp8", 30, 200, device=DEVICE)
    assert_near(gemm.dequantize(DeviceMatrix.of(weights, HALF), torch.float32), dense)


def test_fp8_inputs():
    if gemm.device_limits(torch.device(DEVICE)).capability < (8, 9):
        pytest.skip("this card has no FP8 type")
    weights, dense = random_weights("fp8", 32, 160, 0, True, DEVICE)
    matrix, x = DeviceMatrix.of(weights, HALF), torch.randn(3, 160, device=DEVICE).to(HALF)
    codes, scales = rows_to_fp8(x)
    found = gemm.gemm(codes, scales, matrix, gemm.Tiling.fitted(16, 32, 128, matrix), 1)
    assert_near(found, codes.double() * scales @ dense.T + weights.bias)
    own_codes, own_scales = gemm.rows_to_fp8(x)
    torch.testing.assert_close(own_scales, scales)
    # The interpreter rounds some values to the wrong side.
    assert (own_codes.float() * scales - x).norm() < (0.04 if DEVICE == "cuda" else 0.15) * x.norm()


@pytest.mark.parametrize("format", QUANTIZED)
def test_joined_layers_answer_side_by_side_and_still_work_alone(format):
    parts = [random_weights(format, outputs, 96, 32, True, DEVICE) for outputs in (16, 8, 5)]
    x = torch.randn(3, 96, device=DEVICE)
    layers = [DeviceLinear(DeviceMatrix.of(weights, x.dtype), x) for weights, _ in parts]
    joined, expected = join_linears(layers), [x.double() @ dense.T + weights.bias for weights, dense in parts]
    assert joined.matrix.codes.data_ptr() == layers[0].gemm.matrix.codes.data_ptr()
    for found in (joined(x), torch.cat([layer(x) for layer in layers], dim=1)):
        assert (found - torch.cat(expected, dim=1)).norm() < 0.01 * found.norm()


@pytest.mark.parametrize(
    ("format", "tokens", "count", "group"),
    [
        ("float", 21, 3, 0),
        ("float", 1, 5, 0),
        ("fp8", 2, 2, 128),
        ("int8", 1, 2, 0),
        ("int4", 2, 2, 8),
        ("fp4", 2, 2, 32),
    ],
)
def test_experts(format, tokens, count, group):
    case = random_case(format, tokens, count, 2, group, DEVICE)
    gate_up, down = case.matrices(HALF)
    tiling = gemm.Tiling.fitted(16, 128, 128, down)
    case.check(
        partial(experts.run_experts, gate_up=gate_up, down=down, gate=case.gate, tiling=tiling), HALF, 0.02
    )
