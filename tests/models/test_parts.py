"""A part claims only a module that computes what it does, also where 16 bits blur the comparison."""

import pytest
import torch
from torch import nn

from marula.models.parts.trace import Tracer, identical, same
from tests import tiny
from tests.engine.support import runtime_for


def test_a_traced_input_is_on_the_device_that_the_module_computes_on():
    class Placed(nn.Module):
        def forward(self, x):
            return x.to("meta")

    model = nn.Sequential(Placed())
    [call] = Tracer().run(model, lambda: model(torch.ones(2))).children
    assert call.input.device == call.output.device


def test_a_huge_activation_does_not_hide_a_missing_update():
    residual = torch.ones(5, 8, dtype=torch.bfloat16)
    residual[0, 0] = 8000
    assert same(residual, residual + 1)
    assert not identical(residual, residual + 1)


@pytest.mark.parametrize(("model_type", "reason"), [("diffllama", "it attends more than once in a layer")])
def test_a_model_is_refused_for_its_structure_however_little_that_changes(model_type, reason, tmp_path):
    runtime = runtime_for(tiny.causal_lm(tmp_path, model_type, initializer_range=1e-3), precision="bfloat16")
    assert runtime.describe()["engine"] == {"path": "generate", "cuda_graphs": False, "reason": reason}
