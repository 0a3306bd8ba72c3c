"""Each private part of torch still means what Marula takes it to mean. The kernels' tests cover the GEMMs."""

import torch

from marula import torch_internals as internals
from tests.sources import modules_matching


def test_a_view_knows_its_tensor():
    whole = torch.zeros(4)
    assert internals.viewed_tensor(whole[1:][1:]) is whole
    assert internals.viewed_tensor(whole) is None


def test_a_copy_has_tensors_of_its_own():
    norm, twos = torch.nn.BatchNorm1d(2), torch.full((2,), 2.0)
    twin = internals.copy_with_tensors(norm, {"weight": twos, "running_var": twos})
    assert [each.weight.tolist() + each.running_var.tolist() for each in (norm, twin)] == [[1] * 4, [2] * 4]
    assert isinstance(twin.weight, torch.nn.Parameter) and twin.bias is norm.bias


def test_no_other_module_uses_them():
    private = r"\btorch(\.\w+)*\._[A-Za-z]|(?<!self)\._(parameters|buffers|modules|base)\b"
    assert modules_matching(private) == {"torch_internals.py"}
