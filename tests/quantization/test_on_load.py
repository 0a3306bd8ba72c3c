import weakref

import pytest
import torch
from transformers import AutoModelForCausalLM

from marula.errors import ModelError
from marula.kernels.experts import PackedExperts
from marula.quantization import on_load
from marula.quantization.dequantize import load_dequantized
from marula.storage import FolderSource
from marula.weights.facts import read_facts
from tests import tiny
from tests.quantization.checkpoints import changed_copy, distance, load

IDS = torch.arange(3, 23)[None]
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 32, "head_dim": 16}
MODELS = {
    "gpt2": {},
    "mixtral": EXPERTS,
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 32},
}


@pytest.mark.parametrize("family", MODELS)
def test_rounded_weights_answer_as_their_values_do_and_near_the_plain_ones(tmp_path, family):
    folder = tiny.causal_lm(tmp_path, family, dtype=torch.bfloat16, initializer_range=0.05, **MODELS[family])
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    rounded = load_dequantized(AutoModelForCausalLM, folder, torch.float32, "fp8")(IDS).logits
    model = load(folder, quantization="fp8")
    assert any(isinstance(each, PackedExperts) for each in model.modules()) == (family != "gpt2")
    assert distance(model(IDS).logits, rounded) < 1e-4
    assert 0.002 < distance(rounded, plain) < 0.1
    assert 0 < distance(load(folder, quantization="int8")(IDS).logits, plain) < 0.03


@pytest.mark.parametrize("mode", ["int8", "fp8"])
def test_no_plain_layer_outlives_the_reading_of_the_next(tiny_llama, monkeypatch, mode):
    convert, seen, alive = on_load._Rounding.convert, [], []

    def watched(self, name, tensor):
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(tensor))
        return convert(self, name, tensor)

    monkeypatch.setattr(on_load._Rounding, "convert", watched)
    load(tiny_llama, quantization=mode)
    assert alive == [0] * 14


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_estimates_shrink_experts_only_in_the_modes_that_do(tmp_path, family):
    facts = read_facts(FolderSource(tiny.causal_lm(tmp_path, family, **EXPERTS)))
    saved = facts.memory("bfloat16", "8bit") - facts.memory("bfloat16", "fp8")
    assert saved == pytest.approx(2 * 4 * 3 * 32 * 64, rel=0.06)


def test_a_layer_of_the_wrong_shape_is_named(tiny_llama, tmp_path):
    folder = changed_copy(tiny_llama, tmp_path / "copy", lambda config: config.update(intermediate_size=96))
    with pytest.raises(ModelError, match=r"mlp\.down_proj\.weight .* has the shape \[64, 128\]"):
        load(folder, quantization="fp8")
