"""The one form that checkpoints of grouped 4-bit integers unpack to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.formats import Weights
from ..kernels.linear import PackedLinear, repacked_linear


@dataclass(frozen=True)
class Int4Weights:
    """Column `i` of the codes stands for `(code - zero) * scale`, with those of group `i // group_size`."""

    codes: torch.Tensor  # uint8 [out, in], in 0..15
    scales: torch.Tensor  # [out, groups], in the checkpoint's own floating-point type
    zeros: torch.Tensor  # uint8 [out, groups], in 0..15
    # The last group may be shorter.
    group_size: int
    # With act-order, column `i` multiplies input `order[i]`.
    order: torch.Tensor | None = None
    bias: torch.Tensor | None = None

    @property
    def in_stored_order(self) -> Weights:
        return Weights("int4", self.codes, self.scales, self.zeros, self.group_size, self.bias)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The [out, in] weight."""
        weight = self.in_stored_order.dense(dtype)
        return weight if self.order is None else weight[:, self.order.argsort()]


def act_order(groups: Tensor, count: int) -> tuple[Tensor | None, int]:
    """From each input's group: the order that brings the groups together, if any, and the size of one."""
    groups, order = groups.sort(stable=True)
    size, columns = max(1, int((groups == 0).sum())), torch.arange(len(groups), device=groups.device)
    if (groups != columns // size).any() or groups[-1] + 1 != count:
        raise ValueError(f"its g_idx does not put the inputs in {count} equal groups")
    return None if torch.equal(order, columns) else order, size


def int4_linear(weights: Int4Weights, dtype: torch.dtype) -> PackedLinear:
    layer = repacked_linear(weights.in_stored_order, dtype)
    return layer if weights.order is None else ReorderedLinear(layer, weights.order)


class ReorderedLinear(PackedLinear):
    """Act-order: the inputs are sorted, so that those of each group lie together."""

    order: Tensor

    def __init__(self, layer: PackedLinear, order: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, layer.bias, layer.weight)
        self.sorted = layer
        self.register_buffer("order", order)

    def multiply(self, x: Tensor) -> Tensor:
        return self.sorted.multiply(x.index_select(1, self.order))

    def dense_weight(self) -> Tensor:
        return self.sorted.dense_weight()[:, self.order.argsort()]
