"""Each back end's paged attention against the textbook formula, on random batches."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.kernels import portable
from marula.kernels.cpu import operations as cpu
from tests.kernels.attention_cases import check_attention


@pytest.mark.parametrize("backend", [cpu, portable], ids=["numba", "portable"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=30)
@given(seed=st.integers(0, 10_000))
def test_attention(backend, dtype, seed):
    check_attention(backend, dtype, "cpu", seed, rotates=backend is cpu)
