"""Fused attention for blocks that do one more thing between their QKV GEMM and RoPE."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from ...kernels.interface import AttentionLayer
from .attention import ARITHMETIC, FusedAttention
from .context import ForwardContext
from .norm import RmsNorm
from .projection import Projections
from .rope import query_scales
from .trace import ModuleCall, identical


class NormedAttention(FusedAttention):
    """With norms that the kernel lacks: across all heads, as in OLMo, or of values, as in Gemma 4."""

    _norms: list[RmsNorm | None]
    _widths: list[int]

    @classmethod
    def find(
        cls,
        call: ModuleCall,
        context: ForwardContext,
        projections: Projections,
        layer: AttentionLayer,
        parts: dict[Any, Any],
    ) -> Self | None:
        linears = list(filter(projections.fits, call.children))
        if len(linears) != 4 or linears[0].output.shape[-1] != layer.heads * layer.head_dim:
            return None
        norms = [child for child in call.children if isinstance(parts.get(child.module), RmsNorm)]
        across_heads = [norm for norm in norms if norm.input.shape[-1] > layer.head_dim]
        own = [
            next((norm for norm in candidates if identical(norm.input, linear.output)), None)
            for linear, candidates in zip(linears, (across_heads, across_heads, norms), strict=False)
        ]
        # What is left is the usual block, if each such norm counts as a part of its projection.
        normed = {
            linear: replace(linear, output=norm.output.reshape(linear.output.shape))
            for linear, norm in zip(linears, own, strict=False)
            if norm
        }
        children = [normed.get(child, child) for child in call.children if child not in own]
        part = super().find(replace(call, children=children), context, projections, layer, parts)
        if part:
            part._norms = [parts[norm.module] if norm else None for norm in own]
            part._widths = [linear.output.shape[-1] for linear in linears[:3]]
            part.bypassed |= {norm.module for norm in own if norm}
        return part

    def attend(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        pieces = [
            norm.run(rows.contiguous().view(-1, len(norm.weight))).view(rows.shape) if norm else rows
            for rows, norm in zip(qkv.split(self._widths, 1), self._norms, strict=True)
        ]
        return super().attend(torch.cat(pieces, 1), layer)


class ScaledQueryAttention(FusedAttention):
    """With queries that grow with their position, as in Ministral 3."""

    _growth: tuple[float, int]

    @classmethod
    def find(
        cls,
        call: ModuleCall,
        context: ForwardContext,
        projections: Projections,
        layer: AttentionLayer,
        parts: dict[Any, Any],
    ) -> Self | None:
        assert call.attention
        rope = getattr(getattr(call.module, "config", None), "rope_parameters", None) or {}
        positions = call.attention.options.get("position_ids")
        if "llama_4_scaling_beta" not in rope or positions is None or len(call.children) != 4:
            return None
        if set(call.operations) - ARITHMETIC - {"div", "floor", "log"}:
            return None
        growth = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
        query, *others = call.children
        scaled = replace(query, output=query.output * query_scales(positions[0], *growth))
        usual = replace(call, children=[scaled, *others], operations=["mul"], constants=[])
        if part := super().find(usual, context, projections, layer, parts):
            part._growth = growth
        return part

    def attend(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        context, key = self.context, (self._growth, layer.device)
        if (scales := context.by_position.get(key)) is None:
            positions = context.steps[layer.device].position_ids[0]
            scales = context.by_position[key] = query_scales(positions, *self._growth)
        qkv[:, : layer.heads * layer.head_dim].mul_(scales)
        return super().attend(qkv, layer)
