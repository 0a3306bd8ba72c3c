import pytest
import torch

from marula.kernels import portable
from marula.kernels.cpu import operations
from tests.kernels.row_cases import check_act_and_mul, check_lora, check_norm

each_check = pytest.mark.parametrize("check", [check_norm, check_act_and_mul, check_lora])


@each_check
def test_numba_kernels(check):
    check(operations, torch.float32, "cpu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@each_check
def test_portable_operations(check, dtype):
    check(portable, dtype, "cpu")


def test_gelu_is_as_exact_as_torchs():
    x = torch.cat((torch.linspace(-12, 12, 9997), torch.tensor([-1e30, 1e30, torch.nan]))).view(80, 125)
    expected = torch.nn.functional.gelu(x.double()).float()
    torch.testing.assert_close(operations.gelu(x), expected, atol=6e-7, rtol=3e-7, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 7), (33, 100)])
def test_layer_norm_of_a_sum_with_a_large_mean(shape):
    residual, update, (weight, bias) = torch.randn(shape) + 100, torch.randn(shape), torch.randn(2, shape[1])
    expected = torch.layer_norm((residual + update).double(), shape[1:], weight.double(), bias.double(), 0.1)
    found = operations.fused_add_layer_norm(residual, update, weight, bias, 0.1)
    torch.testing.assert_close(found, expected.float(), atol=1e-4, rtol=0)
