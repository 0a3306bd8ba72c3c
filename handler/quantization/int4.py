"""The one form that AWQ and GPTQ weights unpack to."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch.nn import functional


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

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The [out, in] weight."""
        rows, columns = self.codes.shape
        codes = self.codes
        if short := -columns % self.group_size:
            codes = functional.pad(codes, (0, short))
        steps = (
            codes.reshape(rows, -1, self.group_size).view(torch.int8) - self.zeros.view(torch.int8)[..., None]
        )
        weight = steps.to(dtype).mul_(self.scales[..., None]).view(rows, -1)[:, :columns]
        return weight if self.order is None else weight[:, self.order.argsort()]

    def regrouped(self, group_size: int) -> Self:
        """The same weights in smaller groups, whose size divides the present one."""
        repeats, groups = self.group_size // group_size, -(-self.codes.shape[1] // group_size)
        scales, zeros = (each.repeat_interleave(repeats, 1)[:, :groups] for each in (self.scales, self.zeros))
        return replace(self, scales=scales, zeros=zeros, group_size=group_size)


def split_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Spread the last dimension over one uint8 for each four bits, the lowest first."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)
