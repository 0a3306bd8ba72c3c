"""transformers' own model, fed packed tokens, with Marula's attention and KV cache inside."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ..adapters.bank import AdapterBank
from ..kernels.interface import AttentionBackend, AttentionLayer, PackedBatch
from .batching import HostBatch, logit_route, token_route
from .sequence import Chunk

_IMPLEMENTATION = "marula_paged"
# What a model may pass to its attention without changing what attention means.
_UNDERSTOOD = {"scaling", "sliding_window", "softcap", "dropout", "position_ids", "use_cache", "return_dict"}

_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")
AttentionInterface.register(_IMPLEMENTATION, lambda *args, **kwargs: (_attend.get()(*args, **kwargs), None))


class Unsupported(Exception):
    """Why the engine cannot run a model."""


class PagedModel:
    """Learns the attention layers from one trial pass. Their caches are the caller's to allocate."""

    def __init__(self, model: Any, bank: AdapterBank, backend: AttentionBackend) -> None:
        self.model, self._bank, self.backend = model, bank, backend
        self.layers: list[AttentionLayer] = []
        config = model.config.get_text_config()
        _check_config(model, config)
        model.set_attn_implementation(_IMPLEMENTATION)
        tokens = torch.zeros(2, dtype=torch.int64, device=model.device)
        self._forward(tokens, torch.arange(2, device=model.device), 1, self._record)
        if not self.layers:
            raise Unsupported("it does not call transformers' attention interface")
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        if (
            slides
            and getattr(config, "sliding_window", None)
            and not any(each.window for each in self.layers)
        ):
            raise Unsupported("its sliding window exists only as a mask")

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The logits of the chunks' logit rows."""
        host = HostBatch.of(chunks, self.backend, {})
        batches: dict[torch.device, PackedBatch] = {}
        layers = iter(self.layers)

        def batch_on(device: torch.device) -> PackedBatch:
            if device not in batches:
                batches[device] = host.to(device)
            return batches[device]

        def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            qkv = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1).flatten(1)
            layer = next(layers)
            out = self.backend.attention(qkv.contiguous(), layer, batch_on(layer.device), None)
            return out.to(query.dtype).view(1, -1, layer.heads, layer.head_dim)

        batch = batch_on(self.model.device)
        with ExitStack() as stack:
            stack.enter_context(self._bank.route(token_route(chunks)))
            head = self.model.get_output_embeddings()
            reroute = self._bank.route(logit_route(chunks))
            stack.enter_context(head.register_forward_pre_hook(lambda *_: stack.enter_context(reroute)))
            keep = 0 if batch.logit_rows is None else batch.logit_rows.to("cpu", torch.int64)
            return self._forward(batch.tokens.long(), batch.positions.long(), keep, attend)

    def _forward(self, tokens: Tensor, positions: Tensor, keep: Any, attend: Callable[..., Tensor]) -> Tensor:
        before = _attend.set(attend)
        try:
            inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
            logits: Tensor = self.model(**inputs, use_cache=False, logits_to_keep=keep).logits[0]
            return logits
        finally:
            _attend.reset(before)

    def _record(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any = None,
        **options: Any,
    ) -> Tensor:
        given = {name for name, each in options.items() if each is not None and each is not False}
        if unknown := given - _UNDERSTOOD - {"is_causal", "cache_position"}:
            raise Unsupported(f"its attention takes {', '.join(sorted(unknown))}")
        if attention_mask is not None or not options.get("is_causal", getattr(module, "is_causal", True)):
            raise Unsupported("its attention is not plainly causal")
        if key.shape != value.shape:
            raise Unsupported("its keys and values differ in size")
        heads, head_dim = query.shape[1], query.shape[3]
        scale = float(options.get("scaling") or head_dim**-0.5)
        window, softcap = int(options.get("sliding_window") or 0), float(options.get("softcap") or 0)
        self.layers.append(
            AttentionLayer(heads, key.shape[1], head_dim, scale, window, softcap, value.dtype, value.device)
        )
        return query.transpose(1, 2).contiguous()


def _check_config(model: Any, config: Any) -> None:
    """Rule out what a short comparison with the plain model would not show."""
    if getattr(model, "_is_stateful", False):
        raise Unsupported("it keeps a recurrent state")
    if not model._supports_attention_backend:
        raise Unsupported("it does not use transformers' attention interface")
    if not {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys():
        raise Unsupported("it does not take packed positions")
    if getattr(config, "attn_temperature_tuning", False):
        raise Unsupported("its attention counts positions itself")
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise Unsupported(f"it has {', '.join(sorted(others))} layers")
