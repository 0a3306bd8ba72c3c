"""Every family answers as transformers does, on the path that is expected of it."""

import pytest
import torch

from tests import tiny
from tests.engine.support import path_of, runtime_for, texts_of

WINDOW = {"sliding_window": 20}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 16, "tie_word_embeddings": False} | WINDOW
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
FAMILIES = {
    "llama": ("fused", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-yarn": ("fused", "llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "llama-odd-sizes": (
        "fused",
        "llama",
        {"hidden_size": 60, "num_attention_heads": 10, "intermediate_size": 50},
    ),
    "llama-relu": ("paged", "llama", {"hidden_act": "relu"}),
    "qwen2": ("fused", "qwen2", {"use_sliding_window": True, "max_window_layers": 1} | WINDOW),
    "qwen3": ("fused", "qwen3", {"head_dim": 32}),
    "mistral": ("fused", "mistral", WINDOW),
    "gemma": ("fused", "gemma", {"head_dim": 16, "tie_word_embeddings": False}),
    "gemma2": ("fused", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("fused", "gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi": ("paged", "phi", {}),
    "phi3": ("fused", "phi3", {"partial_rotary_factor": 0.5}),
    "phi3-longrope": (
        "generate",
        "phi3",
        {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 36},
    ),
    "gpt2": ("paged", "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("paged", "gpt_neox", {}),
    "opt": ("paged", "opt", {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.2}),
    "starcoder": ("paged", "gpt_bigcode", {"num_key_value_heads": None}),
    "starcoder2": ("paged", "starcoder2", WINDOW),
    "mixtral": ("paged", "mixtral", {"num_local_experts": 4}),
    "gpt-oss": ("generate", "gpt_oss", {"num_local_experts": 4, "head_dim": 16} | WINDOW),
    "bloom": ("generate", "bloom", {}),
    "falcon": ("generate", "falcon", {}),
    "mamba": ("generate", "mamba", {"tie_word_embeddings": False}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_equal_transformers(family, tmp_path):
    path, model_type, shape = FAMILIES[family]
    folder, prompts = tiny.causal_lm(tmp_path, model_type, **shape), tiny.prompts(6)
    runtime = runtime_for(folder)
    assert path_of(runtime) == path
    expected = tiny.reference_texts(folder, prompts, 12)
    assert len(set(expected)) > 3
    assert texts_of(runtime, prompts, max_tokens=12) == expected


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.25), ("float16", 0.03)])
def test_half_precision_stays_near_float32(family, precision, tolerance, tmp_path):
    path, model_type, shape = FAMILIES[family]
    folder = tiny.causal_lm(tmp_path, model_type, dtype=getattr(torch, precision), **shape)
    runtime = runtime_for(folder, precision=precision)
    assert path_of(runtime) == path
    assert tiny.logprob_drift(runtime, folder, tiny.prompts(4)) < tolerance


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "mixtral", "mamba"])
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_float32_from_a_half_checkpoint_is_true_float32(family, stored, tmp_path):
    _, model_type, shape = FAMILIES[family]
    # The root of this width, by which Gemma scales its embeddings, is inexact in 16 bits.
    folder = tiny.causal_lm(tmp_path, model_type, dtype=stored, **shape | {"hidden_size": 96})
    assert tiny.logprob_drift(runtime_for(folder), folder, tiny.prompts(3)) < 2e-5


@pytest.mark.parametrize("family", ["llama", "mamba"])
def test_int8_is_the_same_from_a_half_checkpoint_and_from_its_widened_copy(family, tmp_path):
    _, model_type, shape = FAMILIES[family]
    half, wide = (
        tiny.causal_lm(tmp_path / "half", model_type, dtype=torch.bfloat16, **shape),
        tmp_path / "wide",
    )
    tiny.reference_model(half).save_pretrained(wide)
    tiny.tokenizer().save_pretrained(wide)
    instances = [{"prompt": tiny.TEXT, "max_tokens": 8, "logprobs": 0}]
    first, second = (runtime_for(each, quantization="int8").predict(instances) for each in (half, wide))
    assert first == second
