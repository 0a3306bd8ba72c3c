"""Older and rarer architectures answer as transformers does, each on the path that is expected of it."""

import pytest
import torch

from tests import tiny
from tests.engine.support import PARTS, parts_of, path_of, runtime_for, texts_of
from tests.tiny_families import DELTA_NET, SHARED, family_model

WINDOW = {"sliding_window": 20}
GEMMA = {"head_dim": 24, "query_pre_attn_scalar": 16, "tie_word_embeddings": False} | WINDOW
QWEN4 = DELTA_NET | {"head_dim": 16, "indexer_head_dim": 16, "indexer_budget": 48, "hc_lowrank": 8}
FAMILIES = {
    "llama": ("paged", "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama-yarn": ("paged", "llama", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}),
    "llama-odd-sizes": (
        "paged",
        "llama",
        {"hidden_size": 60, "num_attention_heads": 10, "intermediate_size": 50},
    ),
    "llama-relu": ("paged", "llama", {"hidden_act": "relu"}),
    "mistral": ("paged", "mistral", WINDOW),
    "gemma": ("paged", "gemma", {"head_dim": 16, "tie_word_embeddings": False}),
    "gemma2": ("paged", "gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("paged", "gemma3_text", GEMMA | {"layer_types": ["sliding_attention", "full_attention"]}),
    "phi": ("paged", "phi", {}),
    "phi3": ("paged", "phi3", {"partial_rotary_factor": 0.5}),
    "gpt2": ("paged", "gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt-neox": ("paged", "gpt_neox", {}),
    "opt": ("paged", "opt", {"ffn_dim": 128, "word_embed_proj_dim": 64, "init_std": 0.2}),
    "starcoder": ("paged", "gpt_bigcode", {"num_key_value_heads": None}),
    "starcoder2": ("paged", "starcoder2", WINDOW),
    "mixtral": ("paged", "mixtral", {"num_local_experts": 4}),
    "olmo-clipped": ("paged", "olmo", {"clip_qkv": 1.5}),
    "bloom": ("generate", "bloom", {}),
    "falcon": ("paged", "falcon", {}),
    "falcon-alibi": ("generate", "falcon", {"alibi": True}),
    "mamba": ("generate", "mamba", {"tie_word_embeddings": False}),
    # It keeps its state in its modules, so two calls of `generate` cannot take turns.
    "recurrent-gemma": (
        "generate",
        "recurrent_gemma",
        {"num_hidden_layers": 3, "tie_word_embeddings": False},
    ),
    # Its window is only in its mask, and is longer than the start-up check.
    "phimoe": ("generate", "phimoe", {"num_local_experts": 4, "sliding_window": 48}),
    "olmoe": ("paged", "olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "qwen4": ("generate", "qwen4_text", QWEN4),
    "qwen4-moe": ("generate", "qwen4_moe_text", QWEN4 | SHARED),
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


@pytest.mark.parametrize("family", ["qwen3.5-moe", "gpt-oss", "gemma4", "deepseek-v3", "lfm2", "ministral3"])
def test_bfloat16_stays_near_float32_in_the_newer_families(family, tmp_path):
    folder = family_model(tmp_path, family, dtype=torch.bfloat16, initializer_range=0.05)
    runtime = runtime_for(folder, precision="bfloat16")
    assert path_of(runtime) == "paged"
    assert parts_of(runtime) == PARTS[family]
    assert tiny.logprob_drift(runtime, folder, tiny.prompts(3)) < 0.1


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_scaled_rope_stretches_the_context(kind, tmp_path):
    rope = {"rope_type": kind, "factor": 4.0, "rope_theta": 1e4}
    folder = tiny.causal_lm(tmp_path, max_position_embeddings=48, rope_parameters=rope)
    runtime, prompts = runtime_for(folder), [tiny.TEXT[:size] for size in (20, 80, 200, 260)]
    assert (path_of(runtime), runtime.describe()["context_length"]) == ("paged", 192)
    # One at a time, since transformers keeps the scaling of the longest sequence that it has seen.
    expected = [tiny.reference_texts(folder, [prompt], 20)[0] for prompt in prompts]
    assert texts_of(runtime, prompts, max_tokens=20) == expected


def test_dynamic_rope_is_scaled_for_each_sequence_on_the_fallback_too(tmp_path, monkeypatch):
    monkeypatch.setattr("marula.engine.build._fastest_model", lambda *given: given[-1].append("of this test"))
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    folder = tiny.causal_lm(tmp_path, max_position_embeddings=48, rope_parameters=rope)
    runtime, prompts = runtime_for(folder), [tiny.TEXT[:size] for size in (260, 150)]
    assert path_of(runtime) == "generate"
    expected = [tiny.reference_texts(folder, [prompt], 12)[0] for prompt in prompts]
    assert texts_of(runtime, prompts, max_tokens=12) == expected


def test_a_fallback_is_a_warning_and_shows_in_the_facts(tmp_path, caplog):
    runtime = runtime_for(tiny.causal_lm(tmp_path, "bloom"))
    engine = runtime.describe()["engine"]
    assert (engine["path"], engine["cuda_graphs"], runtime.stats()["engine_fallback"]) == (
        "generate",
        False,
        1,
    )
    assert [
        each for each in caplog.records if each.levelname == "WARNING" and engine["reason"] in each.message
    ]
