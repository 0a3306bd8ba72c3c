"""The weights of a layer in the one form that every checkpoint is read to, and every device repacks from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch
from torch import Tensor

Format = Literal["float", "int8", "fp8", "int4", "fp4"]
FP8 = torch.float8_e4m3fn
_CODES = {"int8": (torch.int8, 127), "fp8": (FP8, torch.finfo(FP8).max)}
# How many weights are widened to float32 at a time while they are quantized.
_CHUNK = 2**24


@dataclass(frozen=True)
class Weights:
    """Column `i` of the codes stands for `(code - zero) * scale`, with those of group `i // group_size`.

    The weights of experts are one matrix, with each expert's rows after those of the one before.
    """

    format: Format
    # [out, in]. The 4-bit formats have a uint8 for each code: 0 to 15, or the bits of an E2M1 float.
    codes: Tensor
    # [out, groups]. Floats have no scales, and only int4 has zero points, which are uint8.
    scales: Tensor | None = None
    zeros: Tensor | None = None
    # The last group may be shorter. 0 stands for one group.
    group_size: int = 0
    bias: Tensor | None = None
    # Whether a GPU with FP8 tensor cores may round the inputs to FP8 too.
    fp8_inputs: bool = False

    @classmethod
    def quantized(
        cls, weight: Tensor, bias: Tensor | None, format: Literal["int8", "fp8"], group_size: int = 0
    ) -> Self:
        """Round to the nearest code, with scales that fit each group's largest weight."""
        (dtype, largest), (outputs, inputs) = _CODES[format], weight.shape
        size, step = group_size or inputs, max(1, _CHUNK // inputs)
        codes = weight.new_empty(outputs, inputs, dtype=dtype)
        scales = weight.new_empty(outputs, -(-inputs // size), dtype=torch.float32)
        for part, own_codes, own_scales in zip(
            *(t.split(step) for t in (weight, codes, scales)), strict=True
        ):
            groups = _in_groups(part.float(), size)
            own_scales.copy_(groups.abs().amax(-1).div_(largest).clamp_(min=torch.finfo().tiny))
            steps = (groups / own_scales[..., None]).flatten(1)[:, :inputs]
            own_codes.copy_(steps.round_() if format == "int8" else steps.clamp_(-largest, largest))
        return cls(format, codes, scales, None, group_size, bias, fp8_inputs=format == "fp8")

    @classmethod
    def concatenated(cls, parts: Sequence[Self]) -> Self:
        """The rows of all, in order."""
        if len({part.kind for part in parts}) > 1:
            raise ValueError("its parts are quantized in different ways")
        if len(parts) == 1:
            return parts[0]
        names = [name for name in ("codes", "scales", "zeros", "bias") if getattr(parts[0], name) is not None]
        return replace(parts[0], **{name: torch.cat([getattr(p, name) for p in parts]) for name in names})  # type: ignore[arg-type]

    @property
    def kind(self) -> tuple[object, ...]:
        """What matrices must share to be concatenated."""
        return self.format, self.codes.shape[1], self.group_size, self.bias is None, self.fp8_inputs

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply `change` to each tensor, whose first dimension is the outputs."""
        scales, zeros, bias = (t if t is None else change(t) for t in (self.scales, self.zeros, self.bias))
        return replace(self, codes=change(self.codes), scales=scales, zeros=zeros, bias=bias)

    def regrouped(self, group_size: int) -> Self:
        """The same weights in smaller groups. No new group may lie across two old ones."""
        inputs = self.codes.shape[1]
        old = torch.arange(0, inputs, group_size, device=self.codes.device) // (self.group_size or inputs)
        scales, zeros = (each if each is None else each[:, old] for each in (self.scales, self.zeros))
        return replace(self, scales=scales, zeros=zeros, group_size=group_size)

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The [out, in] weights."""
        if self.scales is None:
            return self.codes.to(dtype)
        inputs = self.codes.shape[1]
        values = _from_e2m1(self.codes, dtype) if self.format == "fp4" else self.codes.to(dtype, copy=True)
        groups = _in_groups(values, self.group_size or inputs)
        if self.zeros is not None:
            groups.sub_(self.zeros[..., None])
        return groups.mul_(self.scales[..., None]).flatten(1)[:, :inputs]


def split_nibbles(packed: Tensor) -> Tensor:
    """Spread the last dimension over one uint8 for each four bits, the lowest first."""
    octets = packed.contiguous().view(torch.uint8)
    return torch.stack((octets & 15, octets >> 4), dim=-1).flatten(-2)


def _from_e2m1(codes: Tensor, dtype: torch.dtype) -> Tensor:
    # These bits make a float16 that is 2**14 times too small.
    bits = (codes << 4).view(torch.int8).to(torch.int16) << 5 & (0x8E00 - 0x10000)
    return bits.view(torch.float16).mul_(2**14).to(dtype)


def _in_groups(rows: Tensor, size: int) -> Tensor:
    short = -rows.shape[1] % size
    return (torch.nn.functional.pad(rows, (0, short)) if short else rows).unflatten(1, (-1, size))
