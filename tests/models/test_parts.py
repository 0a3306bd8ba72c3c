"""A part claims only a module that computes what it does, also where 16 bits blur the comparison."""

import pytest
import torch
from torch import nn

from marula.models.parts.mlp import GatedMlp
from marula.models.parts.trace import Tracer, identical, same
from tests import tiny
from tests.engine.support import parts_of, runtime_for
from tests.quantization.checkpoints import changed_copy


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


def test_two_attentions_in_a_layer_are_refused_however_little_they_change(tmp_path):
    runtime = runtime_for(tiny.causal_lm(tmp_path, "diffllama", initializer_range=1e-3), precision="bfloat16")
    assert runtime.describe()["engine"]["reason"] == "it attends more than once in a layer"


def test_a_norm_after_rope_is_not_taken_for_one_before_it(tmp_path):
    def differ_in_the_slowest_pair(tensors):
        for name in [name for name in tensors if "query_layernorm" in name or "key_layernorm" in name]:
            tensors[name] = torch.tensor([1.0] * 15 + [2.0])

    base = tiny.causal_lm(tmp_path / "base", "hunyuan_v1_dense", head_dim=16)
    folder = changed_copy(base, tmp_path / "changed", tensors=differ_in_the_slowest_pair)
    assert parts_of(runtime_for(folder, precision="bfloat16")) == {"RmsNorm", "GatedMlp"}


@pytest.mark.parametrize("spread", [0.05, 0.5])
def test_a_faulty_part_is_refused_also_where_the_model_amplifies_rounding(spread, tmp_path, monkeypatch):
    monkeypatch.setattr(GatedMlp, "run", lambda self, rows: torch.zeros_like(rows))
    folder = tiny.causal_lm(tmp_path, dtype=torch.bfloat16, initializer_range=spread, num_hidden_layers=4)
    runtime = runtime_for(folder, precision="bfloat16")
    assert not parts_of(runtime)
    assert "differ from the plain model's" in runtime.describe()["engine"]["reason"]
