"""Recognising transformers' experts by their shape and by what they compute, whatever their family."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from .device_gemm import sample_rows
from .experts import InputScaledMoe, PackedExperts
from .formats import Weights
from .gating import Gate, fit_gate

log = logging.getLogger(__name__)

PROJECTIONS = ("gate_up_proj", "down_proj")
# Far above the rounding of 8-bit weights, and far below the error of a wrong layout.
TOLERANCE = 0.2


@dataclass(frozen=True)
class StockExperts:
    """Where a model's experts are, and how they hold their weights. They need not have values yet."""

    # The module to replace. It is `experts`, or the block around them if that runs each on every token.
    replaced: Any
    experts: Any
    gate: Gate
    # Whether the weights are [expert, in, out], and whether gates and `up`s alternate.
    transposed: bool
    interleaved: bool

    @classmethod
    def find(cls, module: Any) -> Self | None:
        is_block = all(hasattr(module, name) for name in ("router", "shared_expert", "experts", "top_k"))
        experts = module.experts if is_block and not hasattr(module.experts, "has_gate") else module
        own = dict(experts.named_parameters()) if hasattr(experts, PROJECTIONS[0]) else {}
        if own.keys() - {f"{name}_bias" for name in PROJECTIONS} != set(PROJECTIONS):
            return None
        if any(own[name].ndim != 3 or not own[name].is_floating_point() for name in PROJECTIONS):
            return None
        if experts is not module and hasattr(experts, "act_fn") and len(own) == 2:
            gate = fit_gate(lambda gate, up: experts.act_fn(gate) * up)
            return gate and cls(module, experts, gate, True, False)
        if not getattr(experts, "has_gate", False) or getattr(experts, "has_post_expert_norm", False):
            return None
        # With one gate and one `up`, both layouts are the same.
        gate = fit_gate(lambda gate, up: experts._apply_gate(torch.cat((gate, up), dim=-1)))
        return gate and cls(module, experts, gate, experts.is_transposed, not experts.is_concatenated)

    @property
    def count(self) -> int:
        return len(self.experts.down_proj)

    def shape(self, projection: str) -> tuple[int, int]:
        """One expert's outputs and inputs."""
        _, rows, columns = getattr(self.experts, projection).shape
        return (columns, rows) if self.transposed else (rows, columns)

    def weights(self, projection: str) -> Weights:
        weight, bias = (
            getattr(self.experts, projection).data,
            getattr(self.experts, f"{projection}_bias", None),
        )
        rows = (weight.mT if self.transposed else weight).flatten(0, 1)
        return Weights("float", rows, bias=None if bias is None else bias.data.flatten())

    def replacement(self, gate_up: Weights, down: Weights, dtype: torch.dtype) -> nn.Module:
        """What stands in for `replaced`, given its weights in the model's own order of rows."""
        if self.interleaved:
            gate_up = gate_up.with_rows(
                lambda t: t.unflatten(0, (self.count, -1, 2)).transpose(1, 2).flatten(0, 2)
            )
        packed = PackedExperts(gate_up, down, self.gate, self.count, dtype)
        return packed if self.replaced is self.experts else InputScaledMoe(self.replaced, packed).eval()

    def agrees(self, replacement: Callable[..., Any]) -> bool:
        """Try both on a few rows."""
        like = self.experts.down_proj
        x = sample_rows(3, self.shape("down_proj")[0], like.dtype, like.device)
        if self.replaced is self.experts:
            chosen = torch.tensor([[0, -1], [-1, 1], [1, 0]], device=like.device) % self.count
            shares = sample_rows(3, 2, like.dtype, like.device)
            expected, found, shared = self.replaced(x, chosen, shares), replacement(x, chosen, shares), 0
        else:
            expected, found, shared = self.replaced(x)[0], replacement(x)[0], self.replaced.shared_expert(x)
        expected, rounding = expected.float(), 2 * torch.finfo(like.dtype).eps
        allowed = TOLERANCE * (expected - shared).norm() + rounding * expected.norm()
        # Weights that are not finite are no fault of the repacking.
        if not (found - expected).norm() > allowed:
            return True
        log.warning("%s computes something unknown, so it stays as it is", type(self.replaced).__name__)
        return False
