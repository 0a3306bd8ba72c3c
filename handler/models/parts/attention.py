"""The usual attention block as three calls: a QKV GEMM; head norms, RoPE and attention; the output GEMM."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor

from ...kernels.interface import AttentionLayer, Rope
from ...kernels.portable import norm_and_rope
from .base import Part
from .context import ForwardContext
from .norm import RmsNorm
from .projection import Projections
from .rope import CosSin
from .trace import ModuleCall, same

# Anything else, such as a clamp or a scale that grows with the position, may not show in a short trace.
ARITHMETIC = {"mul", "add", "sub", "neg", "sigmoid"}


@dataclass(frozen=True)
class _Recipe:
    rope: Rope
    cos_sin: CosSin | None
    # Whether each query head is followed by a gate for that head's output.
    gated: bool


class FusedAttention(Part):
    def __init__(
        self,
        call: ModuleCall,
        context: ForwardContext,
        projections: Projections,
        layer: AttentionLayer,
        recipe: _Recipe,
    ) -> None:
        super().__init__(call, context)
        *inputs, output = filter(projections.fits, call.children)
        self._qkv, self._output = projections.of(*inputs), projections.of(output)
        self._layer, self._rope, self._cos_sin, self._gated = layer, recipe.rope, recipe.cos_sin, recipe.gated
        self.bypassed = {child.module for child in call.children if not projections.fits(child)}

    @classmethod
    def find(
        cls,
        call: ModuleCall,
        context: ForwardContext,
        projections: Projections,
        layer: AttentionLayer,
        parts: dict[Any, Part],
    ) -> Self | None:
        """`context.rope_outputs` must be the trace's."""
        linears = [child for child in call.children if projections.fits(child)]
        others = [parts.get(child.module) for child in call.children if child not in linears]
        norms = [each for each in others if isinstance(each, RmsNorm) and len(each.weight) == layer.head_dim]
        if len(linears) < 2 or len(others) not in (0, 2) or len(norms) < len(others):
            return None
        if call.constants or set(call.operations) - ARITHMETIC or len({norm.eps for norm in norms}) > 1:
            return None
        *inputs, output = linears
        if not (all(same(each.input, call.input) for each in inputs) and same(output.output, call.output)):
            return None
        rope = Rope(None, False, norms[0].weight, norms[1].weight, norms[0].eps) if norms else Rope(None)
        qkv = torch.cat([each.output.flatten(0, -2) for each in inputs], 1).float()
        recipe = _find_recipe(call, qkv, output.input, layer, rope, context)
        return cls(call, context, projections, layer, recipe) if recipe else None

    def run(self, rows: Tensor) -> Tensor:
        layer, qkv = self._layer, self._qkv(rows)
        if self._cos_sin:
            self._rope.cos_sin = self._cos_sin(self.context)
        if self._gated:
            qkv, gates = _split_gates(qkv, layer)
        attended = self.attend(qkv, layer)
        return self._output(attended.mul_(gates) if self._gated else attended)

    def attend(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        return self.context.kernels.attention(qkv, layer, self.context.batch_of(layer), self._rope)


def _split_gates(qkv: Tensor, layer: AttentionLayer) -> tuple[Tensor, Tensor]:
    width = 2 * layer.heads * layer.head_dim
    queries, gates = qkv[:, :width].unflatten(1, (layer.heads, 2, -1)).unbind(2)
    return torch.cat((queries.flatten(1), qkv[:, width:]), 1), gates.sigmoid().flatten(1)


def _find_recipe(
    call: ModuleCall,
    qkv: Tensor,
    attended: Tensor,
    layer: AttentionLayer,
    rope: Rope,
    context: ForwardContext,
) -> _Recipe | None:
    """How the projections' outputs became what attention was given, and its result what was projected."""
    traced = call.attention
    assert traced
    widths = [layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim, layer.kv_heads * layer.value_dim]
    gated = qkv.shape[1] == sum(widths) + widths[0] and layer.head_dim == layer.value_dim
    qkv, gates = _split_gates(qkv, layer) if gated else (qkv, 1)
    if qkv.shape[1] != sum(widths) or not same(traced.output.float() * gates, attended):
        return None
    queries, keys, values = qkv.split(widths, 1)
    if not same(values, traced.value.transpose(1, 2)):
        return None
    layouts = product(CosSin.candidates(len(context.rope_outputs), layer.device), (False, True))
    matches: list[tuple[float, _Recipe]] = []
    for source, interleaved in layouts if "mul" in call.operations else ():
        candidate = replace(rope, cos_sin=source(context), interleaved=interleaved)
        if candidate.cos_sin is not None and 2 * candidate.cos_sin.shape[2] <= layer.head_dim:
            matches += _scored(call, queries, keys, _Recipe(candidate, source, gated))
    matches = matches or _scored(call, queries, keys, _Recipe(rope, None, gated))
    # In 16 bits, two layer types' frequencies may both come near.
    return min(matches, key=lambda match: match[0])[1] if matches else None


def _scored(call: ModuleCall, queries: Tensor, keys: Tensor, recipe: _Recipe) -> list[tuple[float, _Recipe]]:
    """The recipe with its error, if it gives the traced queries and keys."""
    traced, rope, error = call.attention, recipe.rope, 0.0
    assert traced
    for rows, norm, wanted in ((queries, rope.query_norm, traced.query), (keys, rope.key_norm, traced.key)):
        expected = wanted[0].transpose(0, 1)
        found = rows.reshape(expected.shape).clone()
        norm_and_rope(found, norm, rope)
        if not same(found, expected):
            return []
        error += float((found - expected).norm())
    return [(error, recipe)]
