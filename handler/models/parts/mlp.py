"""Gated MLPs, shared experts among them."""

from functools import partial
from typing import Self

import torch
from torch import Tensor

from ...kernels.interface import ACTIVATION_TERMS, Activation
from .base import Part
from .context import ForwardContext
from .projection import Projections
from .trace import ModuleCall, computes, same


class GatedMlp(Part):
    def __init__(
        self, call: ModuleCall, context: ForwardContext, projections: Projections, activation: Activation
    ) -> None:
        super().__init__(call, context)
        *inputs, down = filter(projections.fits, call.children)
        self._gate_and_up, self._down = projections.of(*inputs), projections.of(down)
        self._activation = activation

    @classmethod
    def find(cls, call: ModuleCall, context: ForwardContext, projections: Projections) -> Self | None:
        linears = [child for child in call.children if projections.fits(child)]
        others = [child for child in call.children if child not in linears]
        if len(linears) not in (2, 3) or call.tensor_arguments != 1 or call.constants:
            return None
        activation: Activation | None = None
        if not others and sorted(call.operations) == ["mul", "silu"]:
            activation = "silu"
        elif len(others) == 1 and call.operations == ["mul"]:
            activation = _activation_of(others[0])
        *inputs, down = linears
        if activation is None or not all(same(each.input, call.input) for each in inputs):
            return None
        gate, up = torch.cat([each.output for each in inputs], -1).float().tensor_split(2, -1)
        if gate.shape != up.shape or not same(_activate(gate, activation) * up, down.input):
            return None
        return cls(call, context, projections, activation) if same(down.output, call.output) else None

    def run(self, rows: Tensor) -> Tensor:
        return self._down(self.context.kernels.act_and_mul(self._gate_and_up(rows), self._activation))


def _activate(x: Tensor, activation: Activation) -> Tensor:
    linear, cubic = ACTIVATION_TERMS[activation]
    return x * torch.sigmoid(x * (linear + cubic * x * x))


def _activation_of(call: ModuleCall) -> Activation | None:
    return next(
        (name for name in ACTIVATION_TERMS if computes(call, partial(_activate, activation=name))), None
    )
