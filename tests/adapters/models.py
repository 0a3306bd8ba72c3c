"""Tiny models of the families whose modules are not all plain linear layers, and multimodal ones."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny

_LINEAR_ATTENTION = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_next": _LINEAR_ATTENTION | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"head_dim": 16, "num_local_experts": 4, "intermediate_size_mlp": 128},
    "gemma4_text": {
        "head_dim": 16,
        "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"],
        "vocab_size_per_layer_input": tiny.VOCABULARY,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURE = {"image_size": 28, "patch_size": 14}
# The text model's type and shape, and the vision tower's shape.
MULTIMODAL = {
    "qwen3_5": (
        "qwen3_5_text",
        _LINEAR_ATTENTION,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 16}, _TOWER | _PICTURE),
    "llama4": (
        "llama4_text",
        FAMILIES["llama4_text"],
        _TOWER
        | _PICTURE
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    ),
}
CLASSES = {"text": AutoModelForCausalLM, "multimodal": AutoModelForImageTextToText}
TEXT_PATTERNS = {
    "target_modules": r"model\.layers\.\d\..*(q|up)_proj|lm_head",
    "exclude_modules": r"model\.layers\.0.*up_proj",
    "rank_pattern": {r"^model\.layers\.1.*q_proj": 2},
    "alpha_pattern": {r"^model\.layers\.1.*up_proj": 20},
    "modules_to_save": ["model.norm"],
}
MULTIMODAL_PATTERNS = {
    "target_modules": r"model\.language_model\..*(q|up)_proj|.*vis.*\.(qkv|q_proj)",
    "alpha_pattern": {r"language_model\.layers\.1.*": 20},
    "modules_to_save": ["language_model.norm"],
}
# The multimodal family, the class that the adapter is trained on, and its options.
CASES = {
    "text patterns": ("qwen3_5", "text", TEXT_PATTERNS),
    "text patterns, Llama 4": ("llama4", "text", TEXT_PATTERNS),
    "names that the tower has too": (
        "gemma3",
        "text",
        {"target_modules": ["q_proj"], "layers_to_transform": 0},
    ),
    "tied tokens": ("gemma3", "text", {"trainable_token_indices": [5]}),
    "multimodal patterns": ("qwen3_5", "multimodal", MULTIMODAL_PATTERNS),
    "all-linear with the tower": ("gemma3", "multimodal", {}),
    "multimodal Llama 4": ("llama4", "multimodal", {"target_modules": ["q_proj", "lm_head"]}),
}


def both_classes(folder, model_type):
    """Save a text model, and a multimodal one around the same weights. Returns both folders."""
    text_type, shape, tower = MULTIMODAL[model_type]
    text = AutoModelForCausalLM.from_pretrained(tiny.causal_lm(folder / "text", text_type, **shape))
    config = AutoConfig.for_model(
        model_type,
        text_config=text.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(config)
    decoder = next(each for each in whole.modules() if type(each) is type(text.model))
    decoder.load_state_dict(text.model.state_dict())
    whole.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    whole.generation_config = text.generation_config
    whole.save_pretrained(folder / "multimodal")
    tiny.tokenizer().save_pretrained(folder / "multimodal")
    return {"text": folder / "text", "multimodal": folder / "multimodal"}
