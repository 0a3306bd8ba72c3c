"""The private parts of transformers and accelerate that Marula uses. They have no public equal."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


@contextmanager
def attending_by(config: Any, implementation: str) -> Iterator[None]:
    """Unlike `set_attn_implementation`, it is quick enough for every step."""
    own, config._attn_implementation = config._attn_implementation, implementation
    try:
        yield
    finally:
        config._attn_implementation = own


def uses_attention_interface(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def keep_encoder_outputs_unexpanded(model: Any) -> None:
    """`generate` then repeats the decoder's inputs for each beam, but not the encoder's outputs."""
    expand = model._expand_inputs_for_generation
    model._expand_inputs_for_generation = lambda **given: expand(**given | {"is_encoder_decoder": False})


def patterns_not_in_checkpoint(model: Any) -> list[str]:
    """Regular expressions for the tensors that the model computes for itself."""
    return list(model._keys_to_ignore_on_load_missing or ())


def weight_conversions(model: Any) -> list[Any]:
    """The model's own list of what its load renamed, which `save_pretrained` undoes."""
    return getattr(model, "_weight_conversions", None) or []


def modules_kept_in_float32(model: Any, dtype: torch.dtype) -> set[str]:
    in_float16 = model._keep_in_fp32_modules if dtype == torch.float16 else None
    return {*(model._keep_in_fp32_modules_strict or ()), *(in_float16 or ())}


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    """What stock experts compute between their two projections."""
    gated: Tensor = experts._apply_gate(gate_up)
    return gated


def has_stock_decoding(tokenizer: Any) -> bool:
    """Whether its class leaves decoding to the Rust tokenizer, apart from the clean-up of spaces."""
    from transformers import TokenizersBackend

    return type(tokenizer)._decode is TokenizersBackend._decode


def device_hook(module: nn.Module) -> Any:
    """On several GPUs, accelerate wraps a module's `forward` in a hook that brings its inputs to it."""
    return getattr(module, "_hf_hook", None)


def forward_name(module: nn.Module) -> str:
    """The attribute that holds the module's own `forward`, inside any device hook."""
    return "_old_forward" if device_hook(module) else "forward"


def hook_like(original: nn.Module, new: nn.Module) -> None:
    """Give `new` the original's device hook. A shallow copy loses the wrapper that it came with."""
    if hook := device_hook(original):
        from accelerate.hooks import add_hook_to_module

        if vars(new).pop("_hf_hook", None):
            del vars(new)["forward"], vars(new)["_old_forward"]
        add_hook_to_module(new, hook)
