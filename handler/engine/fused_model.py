"""The common pre-norm decoder as a few kernels a layer. It shares the plain model's weights."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..adapters.bank import Adapter
from ..kernels.interface import Activation, AttentionLayer, KernelBackend, PackedBatch, Rope
from .paged_model import Unsupported
from .projection import Projection

# Model types of this shape, and what each adds to the weights of its norms.
_NORM_OFFSETS = {
    "llama": 0,
    "mistral": 0,
    "ministral": 0,
    "qwen2": 0,
    "qwen3": 0,
    "phi3": 0,
    "gemma": 1,
    "gemma2": 1,
    "gemma3_text": 1,
}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


@dataclass
class _Layer:
    attention: AttentionLayer
    rotary: str
    activation: Activation
    qkv: Projection
    out: Projection
    gate_and_up: Projection
    down: Projection
    input_norm: Tensor
    mlp_norm: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    # Gemma 2 and 3 also norm what each half of the layer puts out.
    attention_output_norm: Tensor | None
    mlp_output_norm: Tensor | None


class FusedModel:
    def __init__(
        self, model: Any, attention: list[AttentionLayer], backend: KernelBackend, adapter_slots: int
    ) -> None:
        config = model.config
        if config.model_type not in _NORM_OFFSETS or not type(model).__module__.startswith("transformers."):
            raise Unsupported("its layers have a shape of their own")
        if len({layer.device for layer in attention}) > 1:
            raise Unsupported("it is spread over several devices")
        self._model, self.backend, self._slot_count = model, backend, adapter_slots
        self._type = backend.activation_type(model.dtype)
        self._eps = config.rms_norm_eps
        self._softcap = getattr(config, "final_logit_softcapping", None)
        self._projections: list[Projection] = []
        self._layers = [self._fuse(index, each) for index, each in enumerate(attention)]
        self._final_norm = self._norm(model.model.norm)
        self._head = self._project("lm_head")
        self._rotaries = {layer.rotary for layer in self._layers}
        # For each adapter's uid, its row in the projections' tables.
        self.adapter_slots: dict[int, int] = {}

    def _norm(self, module: Any) -> Tensor:
        weight: Tensor = module.weight.float() + _NORM_OFFSETS[self._model.config.model_type]
        return weight

    def _project(self, *names: str) -> Projection:
        parts = {name: self._model.get_submodule(name) for name in names}
        self._projections.append(Projection(parts, self.backend, self._slot_count, self._model.device))
        return self._projections[-1]

    def _fuse(self, index: int, attention: AttentionLayer) -> _Layer:
        decoder = self._model.model
        layer, prefix = decoder.layers[index], f"model.layers.{index}"
        function = type(getattr(layer.mlp, "act_fn", None) or layer.mlp.activation_fn).__name__
        if function not in _ACTIVATIONS:
            raise Unsupported(f"its activation is {function}")

        def project(parent: str, *names: str) -> Projection:
            present = [name for name in names if hasattr(getattr(layer, parent), name)]
            return self._project(*(f"{prefix}.{parent}.{name}" for name in present))

        def norm(parent: Any, name: str) -> Tensor | None:
            return self._norm(getattr(parent, name)) if hasattr(parent, name) else None

        sandwiched = hasattr(layer, "pre_feedforward_layernorm")
        shared_rotary = hasattr(decoder.rotary_emb, "inv_freq")
        return _Layer(
            attention,
            rotary="" if shared_rotary else f"{decoder.config.layer_types[index]}_",
            activation=_ACTIVATIONS[function],
            qkv=project("self_attn", "q_proj", "k_proj", "v_proj", "qkv_proj"),
            out=project("self_attn", "o_proj"),
            gate_and_up=project("mlp", "gate_proj", "up_proj", "gate_up_proj"),
            down=project("mlp", "down_proj"),
            input_norm=self._norm(layer.input_layernorm),
            mlp_norm=self._norm(
                layer.pre_feedforward_layernorm if sandwiched else layer.post_attention_layernorm
            ),
            query_norm=norm(layer.self_attn, "q_norm"),
            key_norm=norm(layer.self_attn, "k_norm"),
            attention_output_norm=norm(layer, "post_attention_layernorm") if sandwiched else None,
            mlp_output_norm=norm(layer, "post_feedforward_layernorm"),
        )

    def set_adapters(self, adapters: Iterable[Adapter]) -> None:
        """Give a slot to each adapter that only adds low-rank terms to the projections."""
        names = {name for projection in self._projections for name in projection.names}
        fitting = {each.uid: each for each in adapters if each.plain and each.low_rank.keys() <= names}
        self.adapter_slots = {uid: slot for uid, slot in self.adapter_slots.items() if uid in fitting}
        free = sorted(set(range(self._slot_count)) - set(self.adapter_slots.values()))
        for uid, slot in zip([uid for uid in fitting if uid not in self.adapter_slots], free, strict=False):
            for projection in self._projections:
                projection.set_adapter(slot, fitting[uid])
            self.adapter_slots[uid] = slot

    @property
    def adapter_ranks(self) -> tuple[int, ...]:
        """What a recorded graph takes for granted about the adapters."""
        return tuple(projection.max_rank for projection in self._projections)

    def hidden(self, batch: PackedBatch) -> Tensor:
        """What the head reads, for the batch's logit rows."""
        ops, eps, runs = self.backend, self._eps, batch.adapter_runs
        angles = {rotary: self._angles(rotary, batch.positions) for rotary in self._rotaries}
        residual = self._model.model.embed_tokens(batch.tokens).to(self._type)
        update = None
        for layer in self._layers:
            qkv = layer.qkv(ops.fused_add_rms_norm(residual, update, layer.input_norm, eps), runs)
            rotation = Rope(angles[layer.rotary], layer.query_norm, layer.key_norm, eps)
            attended = ops.attention(qkv, layer.attention, batch, rotation)
            if layer is self._layers[-1] and batch.logit_rows is not None:
                attended, residual = (each.index_select(0, batch.logit_rows) for each in (attended, residual))
                runs = batch.logit_adapter_runs
            update = layer.out(attended, runs)
            if layer.attention_output_norm is not None:
                update = ops.fused_add_rms_norm(update, None, layer.attention_output_norm, eps)
            hidden = layer.gate_and_up(ops.fused_add_rms_norm(residual, update, layer.mlp_norm, eps), runs)
            update = layer.down(ops.act_and_mul(hidden, layer.activation), runs)
            if layer.mlp_output_norm is not None:
                update = ops.fused_add_rms_norm(update, None, layer.mlp_output_norm, eps)
        return ops.fused_add_rms_norm(residual, update, self._final_norm, eps)

    def logits(self, hidden: Tensor, batch: PackedBatch) -> Tensor:
        logits = self._head(hidden, batch.logit_adapter_runs)
        return logits.div_(self._softcap).tanh_().mul_(self._softcap) if self._softcap else logits

    def _angles(self, rotary: str, positions: Tensor) -> Tensor:
        source = self._model.model.rotary_emb
        turns = positions[:, None] * getattr(source, f"{rotary}inv_freq").float()
        angles, scaling = (
            torch.stack((turns.cos(), turns.sin()), 1),
            getattr(source, f"{rotary}attention_scaling"),
        )
        return angles if scaling == 1 else angles.mul_(scaling)
