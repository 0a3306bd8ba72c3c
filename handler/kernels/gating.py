"""The gated activation between an expert's two GEMMs."""

from collections.abc import Callable
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from .interface import ACTIVATION_TERMS


class Gate(NamedTuple):
    """`g * sigmoid(g * (linear + cubic * g * g)) * (up + offset)`, with both inputs clamped at `limit`."""

    linear: float
    cubic: float
    limit: float = inf
    offset: float = 0.0

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.float().clamp(max=self.limit), up.float().clamp(-self.limit, self.limit)
        return gate * torch.sigmoid(gate * (self.linear + self.cubic * gate * gate)) * (up + self.offset)


def fit_gate(function: Callable[[Tensor, Tensor], Tensor]) -> Gate | None:
    """The Gate that equals a model's own `function(gate, up)`, if one does. It is found by trying values."""

    def at(gate: float, up: float) -> float:
        return float(function(*torch.tensor([[[gate]], [[up]]], dtype=torch.float64, device="cpu")))

    far = 1e4
    try:
        rise = at(1, 1) - at(1, 0)
    except RuntimeError:
        # It has weights of its own, or takes one width only.
        return None
    if not 0 < rise < 1:
        return None
    offset = at(1, 0) / rise
    limit = at(1, far) / rise - offset
    slope = float(torch.tensor(rise, dtype=torch.float64, device="cpu").logit())
    sizes = torch.logspace(-2, 4, 31, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat((-sizes, sizes))] * 2).T[..., None]
    expected = function(gate, up)
    for linear, cubic in (*ACTIVATION_TERMS.values(), (slope, 0.0)):
        fit = Gate(linear, cubic, limit if limit < 0.99 * far else inf, offset)
        if ((fit(gate, up) - expected).abs() <= 1e-5 * (expected.abs() + up.abs() + 1)).all():
            return fit
    return None
