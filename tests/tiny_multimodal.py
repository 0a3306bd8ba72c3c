"""Tiny random models that have a vision tower."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

_LAYERS = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _LAYERS | {
    "vocab_size": tiny.VOCABULARY,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_VISION = _LAYERS | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
_QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "partial_rotary_factor": 1.0,
    **{f"linear_{kind}_head_dim": 16 for kind in ("key", "value")},
    **{f"linear_num_{kind}_heads": 2 for kind in ("key", "value")},
}
_PROJECTOR = {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
# For each model type: what its text part and its vision tower need besides.
MODEL_TYPES = {
    "gemma3": ({"sliding_window": 24}, _VISION),
    "gemma4": (
        {
            "global_head_dim": 16,
            "vocab_size_per_layer_input": tiny.VOCABULARY,
            "hidden_size_per_layer_input": 8,
        },
        _LAYERS | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "qwen2_5_vl": (_MROPE, _QWEN_VISION),
    "qwen3_vl": (_MROPE, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (_MROPE | _LINEAR_ATTENTION, _QWEN_VISION),
    "mistral3": ({}, _VISION),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 64}, _VISION | _PROJECTOR),
    "llava": ({}, _VISION),
    "smolvlm": ({}, _VISION),
}


def image_text_model(folder, model_type, dtype=torch.float32):
    text, vision = MODEL_TYPES[model_type]
    config = AutoConfig.for_model(model_type, text_config=_TEXT | text, vision_config=dict(vision))
    config.initializer_range = 0.2
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.update(pad_token_id=0, eos_token_id=2)
    model.to(dtype).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
