"""Marula's attention and KV cache behind transformers' attention interface, for any module that calls it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from ...kernels.interface import AttentionLayer
from ...transformers_internals import attending_by, attention_of, uses_attention_interface
from ..check import Unsupported
from .context import ForwardContext
from .rope import query_scales
from .trace import ModuleCall

_IMPLEMENTATION = "marula_paged"
# What a model may pass to its attention without changing what attention means.
_UNDERSTOOD = {
    *("scaling", "sliding_window", "softcap", "s_aux", "is_causal", "dropout"),
    *("position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"),
}

attend_with: ContextVar[Callable[..., Tensor]] = ContextVar("attend_with")
AttentionInterface.register(
    _IMPLEMENTATION, lambda *args, **kwargs: (attend_with.get()(*args, **kwargs), None)
)


def redirected_attention(language_model: Any) -> ExitStack:
    """Its attention goes to `attend_with`. A vision tower has its own config, and is left alone."""
    if not uses_attention_interface(language_model):
        raise Unsupported("it does not use transformers' attention interface")
    undo = ExitStack()
    undo.callback(language_model.set_attn_implementation, attention_of(language_model.config))
    language_model.set_attn_implementation(_IMPLEMENTATION)
    return undo


def plain_attention(encoder: Any) -> Callable[[], AbstractContextManager[None]]:
    """A way back to its present attention, for an encoder that may share its config with the decoder."""
    return partial(attending_by, encoder.config, attention_of(encoder.config))


class PagedAttention:
    """The attention layers of a traced model. Their caches are the caller's to allocate."""

    def __init__(self, calls: list[ModuleCall], config: Any, context: ForwardContext) -> None:
        self._context = context
        self.layers: dict[nn.Module, AttentionLayer] = {}
        # For a layer that reads another's keys and values, that other.
        self.sources: dict[AttentionLayer, AttentionLayer] = {}
        # Those that attend to an encoder's output.
        self.cross: set[AttentionLayer] = set()
        writers: dict[int, AttentionLayer] = {}
        for call in calls:
            assert call.attention
            is_cross = call.attention.key.shape[2] != call.attention.query.shape[2]
            layer = self.layers[call.module] = _describe(call, config, is_cross)
            if is_cross:
                self.cross.add(layer)
            source = writers.setdefault(id(call.attention.key), layer)
            if source is not layer and (source.window, source.chunk) == (layer.window, layer.chunk):
                layer.writes_cache, self.sources[layer] = False, source
        if not calls:
            raise Unsupported("it does not call transformers' attention interface")
        if len(self.layers) < len(calls):
            raise Unsupported("it runs an attention layer more than once")
        kinds = getattr(config, "layer_types", None)
        slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
        if slides and not any(layer.window for layer in self.layers.values()):
            raise Unsupported("its sliding window exists only as a mask")
        # Llama 4 counts positions from the start of the batch for this, so it is done here instead.
        self.tempered = [
            each
            for each in self.layers
            if getattr(each, "attn_temperature_tuning", False) and not each.use_rope
        ]

    def __call__(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        layer = self.layers[module]
        batch = self._context.batch_of(layer)
        if module in self.tempered:
            scales = query_scales(batch.positions + 1, module.attn_scale, module.floor_scale)
            query = (query * scales).to(query.dtype)
        parts = (query, key, value) if layer.writes_cache else (query,)
        qkv = torch.cat([each[0].transpose(0, 1).flatten(1) for each in parts], dim=1)
        out = self._context.kernels.attention(qkv, layer, batch, None)
        return out.view(1, -1, layer.heads, layer.value_dim)


def _describe(call: ModuleCall, config: Any, is_cross: bool) -> AttentionLayer:
    attention, module = call.attention, call.module
    assert attention
    options = {name: each for name, each in attention.options.items() if each is not None}
    if hasattr(module, "has_relative_attention_bias") and config.is_decoder:
        options.pop("position_bias", None)
    if unknown := {name for name, each in options.items() if each is not False} - _UNDERSTOOD:
        raise Unsupported(f"its attention takes {', '.join(sorted(unknown))}")
    if attention.mask is not None or not (
        is_cross or options.get("is_causal", getattr(module, "is_causal", True))
    ):
        raise Unsupported("its attention is not plainly causal")
    kinds, index = getattr(config, "layer_types", None), getattr(module, "layer_idx", None)
    kind = kinds[index] if kinds and index is not None else None
    window = options.get("sliding_window") or (config.sliding_window if kind == "sliding_attention" else 0)
    _, heads, _, head_dim = attention.query.shape
    return AttentionLayer(
        heads=heads,
        kv_heads=attention.key.shape[1],
        head_dim=head_dim,
        value_dim=attention.value.shape[3],
        scale=float(options.get("scaling") or head_dim**-0.5),
        dtype=attention.value.dtype,
        device=attention.value.device,
        window=int(window or 0),
        chunk=config.attention_chunk_size if kind == "chunked_attention" else 0,
        softcap=float(options.get("softcap", 0)),
        writes_cache=not is_cross,
        sinks=options["s_aux"].float().contiguous() if "s_aux" in options else None,
    )
