"""Each private part of transformers and accelerate still means what Marula takes it to mean."""

import copy

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, ByT5Tokenizer

from marula import transformers_internals as internals
from tests import tiny
from tests.sources import modules_matching


def skeleton(model_type, auto_class=AutoModelForCausalLM):
    with torch.device("meta"):
        return auto_class.from_config(AutoConfig.for_model(model_type, num_hidden_layers=1))


def test_what_a_model_says_of_itself():
    llama, bloom = map(skeleton, ("llama", "bloom"))
    assert [internals.uses_attention_interface(each) for each in (llama, bloom)] == [True, False]
    with internals.attending_by(llama.config, "eager"):
        assert internals.attention_of(llama.config) == "eager"
    assert internals.attention_of(llama.config) == "sdpa"
    t5, marian = (skeleton(each, AutoModelForSeq2SeqLM) for each in ("t5", "marian"))
    assert internals.modules_kept_in_float32(t5, torch.float16) == {"wo"}
    assert not internals.modules_kept_in_float32(t5, torch.bfloat16)
    assert any("embed_positions" in each for each in internals.patterns_not_in_checkpoint(marian))


def test_a_load_lists_its_conversions(tmp_path):
    model = tiny.reference_model(tiny.causal_lm(tmp_path, "mixtral", num_local_experts=2))
    assert any(
        "block_sparse_moe" in str(each.source_patterns) for each in internals.weight_conversions(model)
    )


def test_the_gate_of_stock_experts():
    experts, gate_up = skeleton("mixtral").model.layers[0].mlp.experts, torch.tensor([[1.0, -2.0, 3.0, 4.0]])
    expected = torch.nn.functional.silu(gate_up[:, :2]) * gate_up[:, 2:]
    torch.testing.assert_close(internals.apply_gate(experts, gate_up), expected)


def test_which_tokenizers_decode_in_their_own_way(tiny_llama):
    assert internals.has_stock_decoding(AutoTokenizer.from_pretrained(tiny_llama))
    assert not internals.has_stock_decoding(ByT5Tokenizer())


def test_a_copy_gets_a_device_hook_of_its_own():
    original = add_hook_to_module(torch.nn.Identity(), AlignDevicesHook("meta"))
    twin = copy.copy(original)
    internals.hook_like(original, twin)
    setattr(twin, internals.forward_name(twin), lambda x: x[:1])
    outputs = [each(torch.ones(2)) for each in (original, twin)]
    assert [(len(each), each.is_meta) for each in outputs] == [(2, True), (1, True)]


def test_no_other_module_uses_them():
    names = "attn_impl|can_set_attn|keys_to_ignore|weight_conv|keep_in_fp32|apply_gate|hf_hook|old_forward"
    assert modules_matching(rf'[."]_({names})|(?<!self)\._decode\b') == {"transformers_internals.py"}
