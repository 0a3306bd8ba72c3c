import pytest
import torch

from marula.kernels.cpu import operations
from tests.kernels.row_cases import check_act_and_mul, check_low_rank, check_norm


@pytest.mark.parametrize("check", [check_norm, check_act_and_mul, check_low_rank])
def test_numba_kernels(check):
    check(operations, torch.float32, "cpu")
