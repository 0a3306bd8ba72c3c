"""The Triton kernels: on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

from tests.kernels.attention_cases import Case, check_attention, random_case
from tests.kernels.row_cases import check_act_and_mul, check_lora, check_norm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The interpreter has no bfloat16.
DTYPES = [torch.float32, torch.bfloat16 if DEVICE == "cuda" else torch.float16]
pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(scope="module")
def backend():
    if DEVICE == "cpu" and "TRITON_INTERPRET" not in os.environ:
        pytest.skip("this machine has a GPU that torch cannot use")
    pytest.importorskip("triton")
    from marula.kernels.cuda import operations

    return operations


@pytest.mark.parametrize("seed", range(12 if DEVICE == "cuda" else 2))
def test_attention(backend, dtype, seed):
    check_attention(backend, dtype, DEVICE, random_case(seed, 300 if DEVICE == "cuda" else 40))


def test_attention_with_split_kv(backend, dtype):
    case = Case(lengths=(340,), chunk_sizes=([337], [1], [2]), group=1, window=290, sinks=True, padding=1)
    check_attention(backend, dtype, DEVICE, case)


def test_rows(backend, dtype):
    check_norm(backend, dtype, DEVICE)
    check_act_and_mul(backend, dtype, DEVICE)


def test_lora(backend, dtype):
    check_lora(backend, dtype, DEVICE)
