"""The same tiny decoder as a text model and as a multimodal one, and adapters for each."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests import tiny
from tests.tiny_families import FAMILIES

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PICTURE = {"image_size": 28, "patch_size": 14}
# The text model's type and shape, and the vision tower's shape.
MULTIMODAL = {
    "qwen3_5": (
        *FAMILIES["qwen3.5"],
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 16}, _TOWER | _PICTURE),
    "llama4": (
        *FAMILIES["llama4"],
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
