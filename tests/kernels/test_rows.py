import pytest
import torch

from marula.kernels import portable
from marula.kernels.cpu import operations
from tests.kernels.row_cases import check_act_and_mul, check_lora, check_norm

pytestmark = pytest.mark.parametrize("check", [check_norm, check_act_and_mul, check_lora])


def test_numba_kernels(check):
    check(operations, torch.float32, "cpu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
def test_portable_operations(check, dtype):
    check(portable, dtype, "cpu")
