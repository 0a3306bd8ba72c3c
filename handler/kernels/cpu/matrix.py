"""Repacking a weight matrix into panels, and multiplying by it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..formats import FP8, Weights, split_nibbles
from ..memory import joined, release_mapped_pages, reserve_weights
from .gemm import gemm_kernel
from .target import HAS_BFLOAT16_DOT, HAS_FLOAT16_LOADS, LANES, PANEL, thread_count
from .tile import (
    BFLOAT16_PAIRS,
    BFLOAT16_SPLIT,
    EXPONENT_SHIFT,
    FLOAT4,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    ZERO_POINT_MASK,
)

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
    # The matrices of experts follow one another, each with `out_features` outputs in whole panels.
    experts: int = 1
    # Which of the panels' outputs are real, where a join left padding between its parts.
    kept: Tensor | None = None
    # Another matrix then reads these panels too, so a later join must not release their pages.
    in_a_join: bool = False

    def __post_init__(self) -> None:
        self._hold(self.panels)

    def _hold(self, panels: Tensor) -> None:
        # Decode makes over a hundred calls a token, so whatever they share is worked out once.
        self.panels, count = panels, len(panels) // self.experts
        self.padded_outputs = count * PANEL
        self._arguments = panels.data_ptr(), count, panels.shape[1], self.in_features, self.group, self.groups

    @classmethod
    def of(cls, weights: Weights, dtype: torch.dtype, experts: int = 1) -> Self | None:
        """Repack without loss, for a model of type `dtype`. None if no layout takes these weights."""
        outputs, inputs = len(weights.codes) // experts, weights.codes.shape[1]
        if experts > 1:
            weights = weights.with_rows(lambda rows: _each_in_panels(rows, experts))
        group, matrix = math.gcd(weights.group_size, inputs), None
        if weights.scales is None:
            matrix = cls.of_floats(weights.codes, weights.bias, bfloat16_inputs=dtype == torch.bfloat16)
        elif weights.format == "int8":
            matrix = cls._of_int8_codes(weights)
        elif weights.format == "int4" and group % 4 == 0:
            even = weights.regrouped(group)
            assert even.scales is not None and even.zeros is not None
            matrix = cls.of_int4(even.codes.contiguous(), even.scales, even.zeros, group, even.bias)
        elif HAS_FLOAT16_LOADS and (weights.format == "fp8" or (weights.format == "fp4" and group % 4 == 0)):
            matrix = cls._of_small_floats(weights.regrouped(group))
        return matrix and replace(matrix, out_features=outputs, experts=experts)

    @staticmethod
    def int8_group(inputs: int) -> int:
        """The longest groups that the int8 layout takes. Each has a scale anyway, so rounding may use it."""
        return _longest_run(inputs + -inputs % 32)

    @classmethod
    def of_floats(cls, weight: Tensor, bias: Tensor | None, bfloat16_inputs: bool = False) -> Self:
        """Repack without loss. Float32 weights that were widened from 16 bits are narrowed again.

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
        matrix = cls._of_int8_codes(Weights.quantized(weight, bias, "int8", cls.int8_group(weight.shape[1])))
        assert matrix is not None
        return matrix

    @classmethod
    def _of_int8_codes(cls, weights: Weights) -> Self | None:
        outputs, inputs = weights.codes.shape
        if weights.group_size % 4:
            return None
        group = _longest_run(weights.group_size) if weights.group_size else cls.int8_group(inputs)
        scales = weights.regrouped(group).scales
        assert scales is not None
        codes = _in_panels(pad(weights.codes, (0, -inputs % group)).contiguous()).unflatten(2, (-1, group))
        steps = _after_scales(codes.view(torch.int16).permute(0, 2, 3, 1), _in_panels(scales.float()))
        return cls(_after_biases(steps, weights.bias), INT8, inputs, outputs, group, scales.shape[1])

    @classmethod
    def _of_small_floats(cls, weights: Weights) -> Self:
        assert weights.scales is not None
        (outputs, inputs), groups = weights.codes.shape, weights.scales.shape[1]
        layout, codes = FLOAT8, weights.codes.view(torch.uint8)
        if weights.format == "fp4":
            layout, codes = FLOAT4, (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int16)
        steps = _in_panels(codes).unflatten(2, (groups, -1)).permute(0, 2, 3, 1)
        steps = _after_scales(steps, _in_panels(weights.scales.float() * EXPONENT_SHIFT[layout]))
        return cls(_after_biases(steps, weights.bias), layout, inputs, outputs, weights.group_size, groups)

    @classmethod
    def of_int4(cls, codes: Tensor, scales: Tensor, zeros: Tensor, group: int, bias: Tensor | None) -> Self:
        """Repack `(codes - zeros) * scales`. Zero points are whole, and `group` is a multiple of 4."""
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
        if len({(part.layout, part.in_features, part.group) for part in parts}) > 1:
            return None
        panels = joined([part.panels for part in parts])
        for part, view in zip(parts, panels.split([len(part.panels) for part in parts]), strict=True):
            if not part.in_a_join and part.panels.data_ptr() != view.data_ptr():
                release_mapped_pages(part.panels)
            part._hold(view)
            part.in_a_join = True
        kept = None
        if any(part.out_features % PANEL for part in parts[:-1]):
            starts = accumulate((part.padded_outputs for part in parts), initial=0)
            kept = torch.cat(
                [at + torch.arange(p.out_features) for p, at in zip(parts, starts, strict=False)]
            )
        return replace(parts[0], panels=panels, out_features=sum(p.out_features for p in parts), kept=kept)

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
        rows = rows.reshape(self.experts, self.padded_outputs, -1)[..., : self.in_features]
        return self._real(rows).flatten(0, 1).float()

    def _real(self, padded: Tensor) -> Tensor:
        return padded[:, : self.out_features] if self.kept is None else padded.index_select(1, self.kept)

    def _dequantized(self, groups: Tensor) -> Tensor:
        """[panel, PANEL, group, k]"""
        bits, codes = (
            groups[..., : 4 * PANEL].view(torch.int32).transpose(1, 2)[..., None],
            groups[..., 4 * PANEL :],
        )
        if self.layout == INT8:
            pairs = codes.view(torch.int8).unflatten(2, (-1, PANEL, 2))
            return pairs.permute(0, 3, 1, 2, 4).flatten(3) * bits.view(torch.float32)
        if self.layout in EXPONENT_SHIFT:
            steps = codes.unflatten(2, (-1, PANEL, 1 if self.layout == FLOAT8 else 2))
            rows = steps.permute(0, 3, 1, 2, 4).flatten(2).flatten(0, 1)
            scales = bits.view(torch.float32).flatten(2).flatten(0, 1) / EXPONENT_SHIFT[self.layout]
            if self.layout == FLOAT8:
                return Weights("fp8", rows.view(FP8), scales, None, self.group).dense(torch.float32)
            return Weights("fp4", split_nibbles(rows), scales, None, self.group).dense(torch.float32)
        octets = codes.unflatten(2, (-1, LANES, 2, 2)).permute(0, 3, 1, 2, 5, 4).flatten(3)
        nibbles = torch.cat((octets & 15, octets >> 4), dim=1)
        return (nibbles - (bits & ZERO_POINT_MASK)) * (bits & ~ZERO_POINT_MASK).view(torch.float32)

    def __call__(self, x: Tensor) -> Tensor:
        """[rows, in_features] of any float type, to float32 [rows, out_features]."""
        if x.dtype is not torch.float32 or not x.is_contiguous():
            x = x.float().contiguous()
        rows, width = x.shape
        if width != self.in_features:
            raise ValueError(f"a layer of {self.in_features} inputs was given {width}")
        out = x.new_empty(rows, self.padded_outputs)
        if rows:
            gemm_kernel(self.layout)(
                x.data_ptr(), rows, out.data_ptr(), 0, 1, thread_count(), *self._arguments
            )
        return out if self.padded_outputs == self.out_features else self._real(out).contiguous()

    def multiply_grouped(self, x: int, rows: int, out: int, segments: int, count: int) -> None:
        """`gemm_kernel` on addresses. The rows of `out` have `padded_outputs` each."""
        gemm_kernel(self.layout)(x, rows, out, segments, count, thread_count(), *self._arguments)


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


def _each_in_panels(rows: Tensor, experts: int) -> Tensor:
    """Pad each expert's rows to whole panels."""
    each = rows.unflatten(0, (experts, -1))
    if not (missing := -each.shape[1] % PANEL):
        return rows
    return torch.cat((each, each.new_zeros(experts, missing, *each.shape[2:])), dim=1).flatten(0, 1)


def _after_scales(steps: Tensor, scales: Tensor) -> Tensor:
    """[panel, group, ...] codes and [panel, PANEL, group] scales, as the bytes of each group."""
    parts = (scales.transpose(1, 2), steps)
    return torch.cat([part.contiguous().flatten(2).view(torch.uint8) for part in parts], dim=2)


def _after_biases(steps: Tensor, bias: Tensor | None) -> Tensor:
    header = 4 * PANEL
    panels = reserve_weights(len(steps), header + steps[0].numel() * steps.element_size())
    panels[:, header:].view(steps.dtype).unflatten(1, steps.shape[1:]).copy_(steps)
    # Second, so that all threads have shared the page faults.
    if bias is not None:
        panels[:, :header].view(torch.float32)[:] = _in_panels(bias[:, None])[..., 0]
    return panels
