"""Recognising transformers' experts by their shape and by what they compute, whatever their family."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..transformers_internals import apply_gate
from .autotune import untimed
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

    @property
    def count(self) -> int:
        return len(self.experts.down_proj)

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """One expert's outputs and inputs in each projection."""
        tensors = {name: getattr(self.experts, name) for name in PROJECTIONS}
        return {name: (each.mT if self.transposed else each).shape[1:] for name, each in tensors.items()}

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
        gate = fit_gate(lambda gate, up: apply_gate(experts, torch.cat((gate, up), dim=-1)))
        return gate and cls(module, experts, gate, experts.is_transposed, not experts.is_concatenated)

    def path(self, name: str) -> str:
        """The name of the experts, given that of `replaced`."""
        return name if self.replaced is self.experts else f"{name}.experts"

    def bias(self, projection: str) -> Tensor | None:
        bias = getattr(self.experts, f"{projection}_bias", None)
        return None if bias is None else bias.data.flatten()

    def weights(self, projection: str) -> Weights:
        weight = getattr(self.experts, projection).data
        return Weights(
            "float", (weight.mT if self.transposed else weight).flatten(0, 1), bias=self.bias(projection)
        )

    def gates_first(self, gate_up: Weights) -> Weights:
        """From the model's own order of rows to each expert's gates, and then its `up`s."""
        return self._transposed_rows(gate_up, (-1, 2))

    def _transposed_rows(self, gate_up: Weights, grid: tuple[int, int]) -> Weights:
        if not self.interleaved:
            return gate_up
        return gate_up.with_rows(lambda t: t.unflatten(0, (self.count, *grid)).transpose(1, 2).flatten(0, 2))

    def filled(self, gate_up: Weights, down: Weights, dtype: torch.dtype) -> nn.Module:
        """`replaced` itself, with the weights that these stand for. Gates come first in `gate_up`."""
        for name, weights in zip(PROJECTIONS, (self._transposed_rows(gate_up, (2, -1)), down), strict=True):
            dense = weights.dense(dtype).unflatten(0, (self.count, -1))
            setattr(self.experts, name, nn.Parameter((dense.mT if self.transposed else dense).contiguous()))
            if weights.bias is not None:
                setattr(
                    self.experts, f"{name}_bias", nn.Parameter(weights.bias.to(dtype).view(self.count, -1))
                )
        if self.replaced is not self.experts:
            self.replaced.experts = self.experts
        module: nn.Module = self.replaced
        return module

    def replacement(self, gate_up: Weights, down: Weights, dtype: torch.dtype) -> nn.Module:
        """What stands in for `replaced`. Gates come first in `gate_up`."""
        packed = PackedExperts(gate_up, down, self.gate, self.count, dtype)
        return packed if self.replaced is self.experts else InputScaledMoe(self.replaced, packed).eval()

    @untimed()
    def agrees(self, replacement: Callable[..., Any]) -> bool:
        """Try both on a few rows, which choose two experts each, whatever the model's own number."""
        like = self.experts.down_proj
        x = sample_rows(3, self.shapes["down_proj"][0], like.dtype, like.device)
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
