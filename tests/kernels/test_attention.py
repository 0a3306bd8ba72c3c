"""Each back end's paged attention against dense attention."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.kernels import portable
from marula.kernels.cpu import operations as cpu
from tests.kernels.attention_cases import NAMED_CASES, Case, check_attention, random_case

each_backend = pytest.mark.parametrize("backend", [cpu, portable], ids=["numba", "portable"])


@each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@settings(max_examples=40)
@given(seed=st.integers(0, 10_000))
def test_random_layers_and_batches(backend, dtype, seed):
    check_attention(backend, dtype, "cpu", random_case(seed, 150))


@each_backend
@pytest.mark.parametrize("name", NAMED_CASES)
def test_long_contexts_and_wide_heads(backend, name):
    check_attention(backend, torch.float32, "cpu", NAMED_CASES[name])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_the_portable_back_end_takes_any_float_type_in_pieces(dtype, monkeypatch):
    monkeypatch.setattr(portable, "_MAX_ELEMENTS", 500)
    case = Case(lengths=(70, 60), window=40, sinks=True, distances=9, pairs=4, norms=(True, False))
    check_attention(portable, dtype, "cpu", case)
