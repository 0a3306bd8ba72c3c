"""Tiny random models that have a vision tower, their processors, and chats with images."""

import base64
import copy
import io

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from marula.models.processors import processor_class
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
    return _save(folder, model_type, dtype, *MODEL_TYPES[model_type])


def _save(folder, model_type, dtype, text, vision, **options):
    text, vision = copy.deepcopy((_TEXT | text, vision))
    config = AutoConfig.for_model(model_type, text_config=text, vision_config=vision, **options)
    config.initializer_range = 0.2
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.generation_config.update(pad_token_id=0, eos_token_id=2)
    # `to` would also cast Llama 4's complex RoPE table, which is not saved.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


_MARKS = {
    "image_token": "<image>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
    "audio_token": "<audio>",
    "boa_token": "<boa>",
    "eoa_token": "<eoa>",
    "fake_image_token": "<fake_token_around_image>",
    "global_image_token": "<global-img>",
    "break_token": "[IMG_BREAK]",
    "end_token": "[IMG_END]",
    "turn_token": "<end_of_utterance>",
}
_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}] {% for part in m.content %}"
    "{% if part.type == 'image' %}MARK{% else %}{{ part.text }}{% endif %}{% endfor %}\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
_WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_PIXELS = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
_SMOL_PIXELS = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
_CROP = {"height": 24, "width": 24}
_QWEN = ("Qwen2VL", _QWEN_PIXELS, {})
_SMOL = ({}, {"image_size": 32}, {"scale_factor": 2}, "SmolVLM", _SMOL_PIXELS, {"image_seq_len": 16})
# Changes to the text, vision and whole config; the image processor and its options; the processor's options.
SEEING_TYPES = {
    "gemma3": (
        *(_WINDOWS, {"image_size": 48}, {"mm_tokens_per_image": 36}),
        *("Gemma3", {"size": {"height": 48, "width": 48}}, {"image_seq_length": 36}),
    ),
    "gemma4": (
        *(_WINDOWS | {"use_bidirectional_attention": "vision"}, {"position_embedding_size": 64}, {}),
        *("Gemma4", {"patch_size": 4, "max_soft_tokens": 70}, {}),
    ),
    "qwen2_vl": (_MROPE, _QWEN_VISION | {"embed_dim": 32}, {}, *_QWEN),
    "qwen2_5_vl": ({}, {"window_size": 16}, {}, *_QWEN),
    "qwen3_vl": ({}, {}, {}, *_QWEN),
    "qwen3_vl_moe": (_MROPE | _EXPERTS, MODEL_TYPES["qwen3_vl"][1], {}, *_QWEN),
    "qwen3_5": ({}, {}, {}, *_QWEN),
    "qwen3_5_moe": (_MROPE | _LINEAR_ATTENTION | _EXPERTS, _QWEN_VISION, {}, *_QWEN),
    "mistral3": (
        *({}, {"image_size": 64}, {}, "Pixtral", {"size": {"longest_edge": 64}}),
        {"patch_size": 4, "spatial_merge_size": 2, "image_token": "<image>"},
    ),
    "llava": (
        *({}, {"image_size": 24}, {"vision_feature_layer": -1}),
        *("CLIP", {"size": {"shortest_edge": 24}, "crop_size": _CROP}),
        {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
    ),
    "smolvlm": _SMOL,
    "idefics3": ({"model_type": "llama"}, _VISION | _SMOL[1], _SMOL[2], "Idefics3", *_SMOL[4:]),
}


def seeing_model(folder, model_type, dtype=torch.float32):
    """With a processor, and a chat template that shows images. LLaVA's writes no BOS token."""
    text, vision, options, pixel_class, pixel_options, processor_options = SEEING_TYPES[model_type]
    usual_text, usual_vision = MODEL_TYPES.get(model_type, ({}, {}))
    tokenizer = tiny.tokenizer()
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_MARKS)
    sizes = [name for name in ("vocab_size", "vocab_size_per_layer_input") if name in _TEXT | usual_text]
    text = usual_text | text | dict.fromkeys(sizes, tiny.VOCABULARY + 32)
    vision = usual_vision | vision | {"patch_size": 4, "initializer_range": 0.2}
    _save(folder, model_type, dtype, text, vision, image_token_id=tokenizer.image_token_id, **options)
    if model_type == "gemma3":
        # It starts as zeros, which would make every image the same.
        model = AutoModelForImageTextToText.from_pretrained(folder)
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
        model.save_pretrained(folder)

    kind = processor_class(transformers.models.auto.processing_auto.PROCESSOR_MAPPING_NAMES[model_type])
    mark = "<boi>" if model_type == "gemma3" else "<boi><image><eoi>" if "qwen" in model_type else "<image>"
    template = "{{ bos_token }}" * (model_type != "llava") + _TEMPLATE.replace("MARK", mark)
    parts = dict.fromkeys(kind.get_attributes()) | {
        "tokenizer": tokenizer,
        "image_processor": getattr(transformers, f"{pixel_class}ImageProcessorPil")(**pixel_options),
    }
    tokenizer.chat_template = template
    processor = kind(**parts, **processor_options)
    processor.to_json_file(folder / "processor_config.json")
    tokenizer.save_pretrained(folder)
    return folder


def picture(seed, width=56, height=40):
    """A data URI."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize((width, height)).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def chat(*parts):
    """A user's turn of texts and URLs."""
    content = [
        {"type": "image_url", "image_url": {"url": part}}
        if part.startswith(("data:", "http:"))
        else {"type": "text", "text": part}
        for part in parts
    ]
    return [{"role": "user", "content": content}]
