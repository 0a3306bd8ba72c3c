"""Packing a weight matrix into panels, and multiplying by it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..memory import reserve
from .gemm import gemm_kernel, quantize_inputs, round_inputs
from .target import HAS_BFLOAT16_DOT, HAS_FLOAT16_LOADS, LANES, PANEL, thread_count
from .tile import BFLOAT16_PAIRS, BFLOAT16_SPLIT, FLOAT16, FLOAT32, INT4, INT8, STEP_DEPTH, ZERO_POINT_MASK

# The most products of int8 and int16 whose sum fits int32.
_LONGEST_GROUP = 512


@dataclass
class PanelMatrix:
    """`panels` holds one row of bytes for each PANEL outputs: their biases, then their weights."""

    panels: Tensor
    layout: int
    in_features: int
    out_features: int
    # The inputs, with padding, are `groups` runs of `group`.
    group: int
    groups: int = 1

    @classmethod
    def of_floats(cls, weight: Tensor, bias: Tensor | None, bfloat16_inputs: bool = False) -> Self:
        """Pack without loss. Float32 weights that were widened from 16 bits are narrowed again.

        With `bfloat16_inputs`, the inputs may be rounded to that type, which some CPUs multiply faster.
        """
        outputs, inputs = weight.shape
        if bfloat16_inputs and weight.dtype == torch.bfloat16 and HAS_BFLOAT16_DOT and inputs % 2 == 0:
            layout, steps = BFLOAT16_PAIRS, _in_panels(weight.contiguous().view(torch.int32)).transpose(1, 2)
        elif (narrow := _without_loss(weight, torch.bfloat16)) is not None:
            layout, steps = BFLOAT16_SPLIT, _in_panels(narrow).unflatten(1, (2, LANES)).permute(0, 3, 2, 1)
        elif HAS_FLOAT16_LOADS and (narrow := _without_loss(weight, torch.float16)) is not None:
            layout, steps = FLOAT16, _in_panels(narrow).transpose(1, 2)
        else:
            layout, steps = FLOAT32, _in_panels(weight.float()).transpose(1, 2)
        return cls(_after_biases(steps, bias), layout, inputs, outputs, inputs)

    @classmethod
    def of_int8(cls, weight: Tensor, bias: Tensor | None) -> Self:
        """Round to 8 bits, with a scale for each output and each run of at most 512 inputs."""
        outputs, inputs = weight.shape
        padded = inputs + -inputs % 32
        group = _longest_run(padded)
        runs = _in_panels(pad(weight.float(), (0, padded - inputs))).unflatten(2, (-1, group))
        scales = runs.abs().amax(-1).div(127).clamp(min=torch.finfo().tiny)
        codes = runs.div_(scales[..., None]).round_().to(torch.int8)
        steps = codes.view(torch.int16).permute(0, 2, 3, 1)
        return cls(
            _after_biases(_after_scales(steps, scales), bias), INT8, inputs, outputs, group, padded // group
        )

    @classmethod
    def of_int4(cls, codes: Tensor, scales: Tensor, zeros: Tensor, group: int, bias: Tensor | None) -> Self:
        """Pack `(codes - zeros) * scales`. Zero points are whole, and `group` is a multiple of 4."""
        outputs, inputs = codes.shape
        run = _longest_run(group)
        bits = scales.float().view(torch.int32) & ~ZERO_POINT_MASK | zeros.to(torch.int32)
        bits = _in_panels(bits.repeat_interleave(group // run, 1)[:, : inputs // run])
        # [panel, half, lane, group, step, part, k of the pair]
        nibbles = _in_panels(codes).view(-1, 2, LANES, inputs // run, run // 4, 2, 2)
        octets = nibbles[:, 0] | nibbles[:, 1] << 4
        steps = octets.permute(0, 2, 3, 1, 5, 4)
        return cls(_after_biases(_after_scales(steps, bits), bias), INT4, inputs, outputs, run, inputs // run)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self | None:
        """One matrix with the outputs of all, if they are alike. The parts become views of it."""
        alike = len({(part.layout, part.in_features, part.group) for part in parts}) == 1
        if not alike or any(part.out_features % PANEL for part in parts):
            return None
        shape = (sum(len(part.panels) for part in parts), parts[0].panels.shape[1])
        panels = torch.cat([part.panels for part in parts], out=reserve(shape, torch.uint8, huge=True))
        for part, view in zip(parts, panels.split([len(part.panels) for part in parts]), strict=True):
            part.panels = view
        return replace(parts[0], panels=panels, out_features=sum(part.out_features for part in parts))

    def unpack(self) -> Tensor:
        """The [out, in] weights, as float32."""
        body = self.panels[:, 4 * PANEL :]
        if self.layout == BFLOAT16_SPLIT:
            rows = body.view(torch.bfloat16).unflatten(1, (-1, LANES, 2)).permute(0, 3, 2, 1)
        elif self.layout == BFLOAT16_PAIRS:
            rows = body.view(torch.bfloat16).unflatten(1, (-1, PANEL, 2)).transpose(1, 2)
        elif self.layout in (FLOAT32, FLOAT16):
            steps = body.view(torch.float32 if self.layout == FLOAT32 else torch.float16)
            rows = steps.unflatten(1, (-1, PANEL)).transpose(1, 2)
        else:
            rows = self._dequantized(body.unflatten(1, (self.groups, -1)))
        return rows.reshape(len(body) * PANEL, -1)[: self.out_features, : self.in_features].float()

    def _dequantized(self, groups: Tensor) -> Tensor:
        """[panel, PANEL, group, k]"""
        bits, codes = (
            groups[..., : 4 * PANEL].view(torch.int32).transpose(1, 2)[..., None],
            groups[..., 4 * PANEL :],
        )
        if self.layout == INT8:
            pairs = codes.view(torch.int8).unflatten(2, (-1, PANEL, 2))
            return pairs.permute(0, 3, 1, 2, 4).flatten(3) * bits.view(torch.float32)
        octets = codes.unflatten(2, (-1, LANES, 2, 2)).permute(0, 3, 1, 2, 5, 4).flatten(3)
        nibbles = torch.cat((octets & 15, octets >> 4), dim=1)
        return (nibbles - (bits & ZERO_POINT_MASK)) * (bits & ~ZERO_POINT_MASK).view(torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in_features] of any float type, to float32 [rows, out_features]."""
        x = x.float().contiguous()
        rows, width = x.shape
        if width != self.in_features:
            raise ValueError(f"a layer of {self.in_features} inputs was given {width}")
        panels, panel_bytes = self.panels.shape
        out = torch.empty(rows, panels * PANEL, dtype=torch.float32)
        if rows:
            threads = thread_count()
            x, stride = self._as_inputs(x, rows, width)
            steps = self.group // STEP_DEPTH[self.layout]
            weights = (self.panels.data_ptr(), panel_bytes, panels, steps, self.groups)
            gemm_kernel(self.layout)(x.data_ptr(), stride, rows, *weights, out.data_ptr(), threads)
        return out if panels * PANEL == self.out_features else out[:, : self.out_features].contiguous()

    def _as_inputs(self, x: Tensor, rows: int, width: int) -> tuple[Tensor, int]:
        """The rows in the form that this layout reads, and the bytes from one to the next."""
        if self.layout < BFLOAT16_PAIRS:
            return x, 4 * width
        padded = self.group * self.groups
        stride = 2 * padded + (0 if self.layout == BFLOAT16_PAIRS else 4 * self.groups)
        narrow = torch.empty(rows * stride, dtype=torch.uint8)
        if self.layout == BFLOAT16_PAIRS:
            round_inputs(x.data_ptr(), rows, width, narrow.data_ptr())
        else:
            x = x if padded == width else pad(x, (0, padded - width))
            quantize_inputs(x.data_ptr(), rows, self.group, self.groups, narrow.data_ptr(), stride)
        return narrow, stride


def _without_loss(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    if weight.dtype == dtype:
        return weight
    # The first row settles it for nearly every matrix that cannot be narrowed.
    for part in (weight[:1], weight):
        narrow = part.to(dtype)
        if not torch.equal(narrow.to(weight.dtype), part):
            return None
    return narrow


def _longest_run(inputs: int) -> int:
    return next(run for run in range(_LONGEST_GROUP, 0, -4) if inputs % run == 0)


def _in_panels(rows: Tensor) -> Tensor:
    """[outputs, n] as [panels, PANEL, n], padded with zeros."""
    missing = -len(rows) % PANEL
    return (pad(rows, (0, 0, 0, missing)) if missing else rows).unflatten(0, (-1, PANEL))


def _after_scales(steps: Tensor, scales: Tensor) -> Tensor:
    """[panel, group, ...] codes and [panel, PANEL, group] scales, as the bytes of each group."""
    parts = (scales.transpose(1, 2), steps)
    return torch.cat([part.contiguous().flatten(2).view(torch.uint8) for part in parts], dim=2)


def _after_biases(steps: Tensor, bias: Tensor | None) -> Tensor:
    header = 4 * PANEL
    panels = reserve((len(steps), header + steps[0].numel() * steps.element_size()), torch.uint8, huge=True)
    panels[:, :header].view(torch.float32)[:] = 0 if bias is None else _in_panels(bias[:, None])[..., 0]
    panels[:, header:].view(steps.dtype).unflatten(1, steps.shape[1:]).copy_(steps)
    return panels
