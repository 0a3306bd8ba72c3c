"""A tiny model of each family that people fine-tune. Head sizes and RoPE are transformers' defaults."""

from tests import tiny

WINDOW = {"sliding_window": 20}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 40}
SHARED = EXPERTS | {"num_experts": 5, "shared_expert_intermediate_size": 24}
GROUPED = EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
UNTIED = {"tie_word_embeddings": False}


def long_rope(pairs):
    factors = {"short_factor": [1 + n / pairs for n in range(pairs)], "long_factor": [4.0] * pairs}
    return {"rope_parameters": {"rope_type": "longrope"} | factors, "original_max_position_embeddings": 40}


# By name: the model type, and what its config needs beyond tiny.causal_lm's.
FAMILIES = {
    "llama3": (
        "llama",
        {
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 5e5,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }
        },
    ),
    "llama4": (
        "llama4_text",
        {
            "num_local_experts": 3,
            "intermediate_size_mlp": 96,
            "interleave_moe_layer_step": 2,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 40,
            "floor_scale": 16,
        },
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "max_window_layers": 1} | WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"num_experts": 6, "norm_topk_prob": True}),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED),
    "qwen3.5": ("qwen3_5_text", DELTA_NET),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | SHARED),
    "gemma3": ("gemma3_text", MIXED | UNTIED),
    "gemma4": (
        "gemma4_text",
        WINDOW
        | UNTIED
        | {
            "num_hidden_layers": 5,
            "layer_types": ["sliding_attention", *MIXED["layer_types"] * 2],
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "hidden_size_per_layer_input": 8,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 24,
        },
    ),
    "gpt-oss": ("gpt_oss", MIXED | {"num_local_experts": 6, "max_position_embeddings": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "ministral3": (
        "ministral3",
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 32,
                "llama_4_scaling_beta": 0.1,
            }
        },
    ),
    "glm4": ("glm4", {}),
    "glm4-moe": ("glm4_moe", GROUPED | {"use_qk_norm": True}),
    "deepseek-v3": (
        "deepseek_v3",
        GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 24, "kv_lora_rank": 20},
    ),
    "granite": (
        "granite",
        {
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 0.1,
            "logits_scaling": 0.8,
        },
    ),
    "olmo3": ("olmo3", MIXED),
    "smollm3": ("smollm3", UNTIED | {"no_rope_layer_interval": 2}),
    "cohere2": ("cohere2", MIXED | UNTIED | {"logit_scale": 0.5}),
    "phi4": ("phi3", {"partial_rotary_factor": 0.75} | long_rope(6)),
    "lfm2": ("lfm2", UNTIED | {"layer_types": ["conv", "full_attention"], "conv_bias": True}),
}


def family_model(folder, family, **overrides):
    model_type, shape = FAMILIES[family]
    return tiny.causal_lm(folder, model_type, **shape | overrides)
