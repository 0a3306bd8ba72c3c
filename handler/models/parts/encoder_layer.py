"""The post-norm encoder layer of BERT's kin on a CPU: four GEMMs, with one kernel after each."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Self

import torch
from torch import Tensor, nn

from ...kernels.cpu import operations
from .base import Part
from .context import ForwardContext
from .projection import Projections
from .trace import ModuleCall, computes, identical

# From a query, a key and a value of [1, head, token, size], and a scale, to [1, token, head, size].
Attend = Callable[..., Tensor]


class EncoderLayer(Part):
    """Its rows are float32, whatever the model's type."""

    def __init__(
        self, call: ModuleCall, context: ForwardContext, projections: Projections, attend: Attend
    ) -> None:
        super().__init__(call, context)
        *qkv, output, first_norm, up, activation, down, last_norm = _leaves(call)
        self._qkv, self._query, self._kv = (projections.of(*each) for each in (qkv, qkv[:1], qkv[1:]))
        self._output, self._up, self._down = (projections.of(each) for each in (output, up, down))
        self._first_norm, self._last_norm = _add_and_norm(first_norm.module), _add_and_norm(last_norm.module)
        self._activate = operations.gelu if computes(activation, nn.functional.gelu) else activation.module
        (attention,) = (each.attention for each in call.walk() if each.attention)
        self._attend, self._head_shape = attend, attention.query.shape[1::2]
        self._scale = attention.options.get("scaling")
        self.bypassed = {each.module for each in call.walk() if not projections.fits(each)}

    @classmethod
    def find(
        cls, call: ModuleCall, context: ForwardContext, projections: Projections, attend: Attend
    ) -> Self | None:
        leaves, attentions = _leaves(call), [each.attention for each in call.walk() if each.attention]
        arithmetic = [name for each in call.walk() if each.children for name in each.operations]
        if len(leaves) != 9 or len(attentions) != 1 or arithmetic != ["add", "add"]:
            return None
        if not isinstance(call.result, Tensor):
            return None
        *qkv, output, first_norm, up, activation, down, last_norm = leaves
        if not projections.fits(*qkv, output, up, down) or list(activation.module.parameters()):
            return None
        if not all(type(each.module) is nn.LayerNorm for each in (first_norm, last_norm)):
            return None
        traced = attentions[0]
        if not traced.query.shape == traced.key.shape == traced.value.shape:
            return None
        heads = (each.transpose(1, 2) for each in (traced.query, traced.key, traced.value))
        flow = [
            *((call.input, each.input) for each in qkv),
            *zip((each.output for each in qkv), heads, strict=True),
            (traced.output, output.input),
            (output.output + call.input, first_norm.input),
            (first_norm.output, up.input),
            (up.output, activation.input),
            (activation.output, down.input),
            (down.output + first_norm.output, last_norm.input),
            (last_norm.output, call.output),
        ]
        return cls(call, context, projections, attend) if all(identical(*each) for each in flow) else None

    def run(self, rows: Tensor) -> Tensor:
        rows = rows.float()
        return self._from_heads(rows, *self._heads(self._qkv(rows)))

    def run_pooled(
        self, rows: Tensor, pooled: Tensor, on_pooled_rows: AbstractContextManager[object]
    ) -> Tensor:
        """The result for the `pooled` rows alone. The others give only their keys and values."""
        rows = rows.float()
        key, value = self._heads(self._kv(rows))
        rows = rows[pooled]
        with on_pooled_rows:
            return self._from_heads(rows, *self._heads(self._query(rows)), key, value)

    def _heads(self, projected: Tensor) -> tuple[Tensor, ...]:
        """Each projection's part, as [1, head, token, size]."""
        return projected.view(1, projected.shape[0], -1, *self._head_shape).permute(2, 0, 3, 1, 4).unbind()

    def _from_heads(self, rows: Tensor, *qkv: Tensor) -> Tensor:
        attended = self._attend(*qkv, self._scale).reshape(rows.shape[0], -1).float()
        rows = self._first_norm(rows, self._output(attended))
        return self._last_norm(rows, self._down(self._activate(self._up(rows))))


def _leaves(call: ModuleCall) -> list[ModuleCall]:
    return [each for each in call.walk() if not each.children]


def _add_and_norm(norm: nn.Module) -> Callable[[Tensor, Tensor], Tensor]:
    assert isinstance(norm, nn.LayerNorm)
    (width,) = norm.normalized_shape
    weight = torch.ones(width) if norm.weight is None else norm.weight.float()
    bias = torch.zeros(width) if norm.bias is None else norm.bias.float()
    return lambda residual, update: operations.fused_add_layer_norm(residual, update, weight, bias, norm.eps)
