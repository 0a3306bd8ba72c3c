import pytest
import torch
from torch.nn import functional

from marula.kernels.cpu import operations
from marula.models.tower_kernels import TowerKernels


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({"dropout_p": 0.0, "is_causal": False}, True),
        ({"scale": 0.3, "attn_mask": torch.zeros(150, 150)}, True),
        ({"is_causal": True}, False),
        ({"attn_mask": torch.eye(150)}, False),
        ({"attn_mask": torch.eye(150).bool()}, False),
    ],
)
def test_attention_is_pytorchs(options, is_taken):
    inputs = torch.randn(3, 2, 150, 3, 72, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    with TowerKernels(operations, torch.float32) as mode:
        found = functional.scaled_dot_product_attention(*inputs, **options)
    assert bool(mode._plans) == is_taken
    assert (found - functional.scaled_dot_product_attention(*inputs, **options)).abs().max() < 2e-5


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_pytorchs(approximate):
    x = torch.linspace(-30, 30, 999)
    with TowerKernels(operations, torch.float32):
        found = functional.gelu(x, approximate=approximate)
    torch.testing.assert_close(found, functional.gelu(x, approximate=approximate))
