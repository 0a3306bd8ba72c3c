"""Weights as a GPU holds them. Plain PyTorch can read them too, so they work on any device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formats import Format, Weights, split_nibbles

# The 4-bit formats lie in tiles of this many rows and columns.
TILE_ROWS, TILE_COLUMNS = 8, 128


@dataclass(eq=False)
class DeviceMatrix:
    """The rows of experts follow one another, `out_features` for each."""

    format: Format
    # [rows, in]. For 4 bits it is int32 [row tile, column tile, 32, 4], the layout of torch's int4 kernel,
    # in which each thread of a warp finds the codes that a tensor core wants from it.
    codes: Tensor
    # [groups, rows], so that the scales for one stretch of inputs lie together.
    scales: Tensor | None
    zeros: Tensor | None
    bias: Tensor | None
    # 0 stands for one scale a row, which is applied to the sum.
    group_size: int
    in_features: int
    out_features: int
    experts: int
    # The type of the inputs and the outputs.
    dtype: torch.dtype
    fp8_inputs: bool

    @classmethod
    def of(cls, weights: Weights, dtype: torch.dtype, experts: int = 1) -> Self:
        if weights.codes.is_cpu:
            # They may lie in a mapped file, which may change.
            weights = weights.with_rows(torch.clone)
        (rows, inputs), four_bits = weights.codes.shape, weights.format in ("int4", "fp4")
        scales, zeros = (t if t is None else t.T.contiguous() for t in (weights.scales, weights.zeros))
        group_size = weights.group_size if weights.group_size < inputs else 0
        if scales is not None and not (group_size or four_bits):
            scales = scales.float()
        codes = weights.codes.to(dtype) if weights.format == "float" else weights.codes
        return cls(
            format=weights.format,
            codes=_tiled(codes) if four_bits else codes.contiguous(),
            scales=scales,
            zeros=zeros,
            bias=None if weights.bias is None else weights.bias.detach().to(dtype).contiguous(),
            group_size=group_size or inputs * four_bits,
            in_features=inputs,
            out_features=rows // experts,
            experts=experts,
            dtype=dtype,
            fp8_inputs=weights.fp8_inputs,
        )

    @property
    def is_tiled(self) -> bool:
        return self.format in ("int4", "fp4")

    @property
    def kind(self) -> tuple[object, ...]:
        """All that sets two matrices apart, but for their values and their number of outputs."""
        types = (each if each is None else each.dtype for each in (self.scales, self.bias))
        return (
            self.format,
            self.in_features,
            self.group_size,
            self.experts,
            self.dtype,
            self.fp8_inputs,
            *types,
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self | None:
        """One matrix with the outputs of all, if they are alike. The parts become views of it."""
        ragged = parts[0].is_tiled and any(part.out_features % TILE_ROWS for part in parts[:-1])
        if ragged or len({(part.kind, part.codes.device) for part in parts}) > 1:
            return None
        joined = replace(parts[0], out_features=sum(part.out_features for part in parts))
        for name, axis in (("codes", 0), ("scales", 1), ("zeros", 1), ("bias", 0)):
            if getattr(joined, name) is not None:
                tensors = [getattr(part, name) for part in parts]
                setattr(joined, name, whole := torch.cat(tensors, axis))
                for part, view in zip(
                    parts, whole.split([t.shape[axis] for t in tensors], axis), strict=True
                ):
                    setattr(part, name, view)
        return joined

    def first_rows(self, most: int) -> Self:
        """A view of one matrix's first rows. `most` is a multiple of TILE_ROWS."""
        scales, zeros = (each if each is None else each[:, :most] for each in (self.scales, self.zeros))
        codes, rows = self.codes[: most // TILE_ROWS if self.is_tiled else most], min(most, self.out_features)
        return replace(self, codes=codes, scales=scales, zeros=zeros, bias=None, out_features=rows)

    def unpack(self, rows: Tensor | None = None) -> Weights:
        """All the rows, or these."""
        codes = self.codes
        if self.is_tiled:
            words = codes.unflatten(2, (TILE_ROWS, 4)).transpose(1, 2)
            words = words.flatten(0, 1) if rows is None else words[rows // TILE_ROWS, rows % TILE_ROWS]
            # From (thread, run of 32, parity, eight in the run) to the order of the columns.
            codes = split_nibbles(words).unflatten(3, (4, 2, 4)).permute(0, 1, 3, 5, 2, 4).flatten(1)
            codes = codes[: self.experts * self.out_features if rows is None else None, : self.in_features]
        scales, zeros = (each if each is None else each.T for each in (self.scales, self.zeros))
        weights = Weights(self.format, codes, scales, zeros, self.group_size, self.bias)
        if rows is None:
            return weights
        return weights.with_rows(lambda each: each if each is codes and self.is_tiled else each[rows])


def _tiled(codes: Tensor) -> Tensor:
    padded = pad(codes, (0, -codes.shape[1] % TILE_COLUMNS, 0, -len(codes) % TILE_ROWS))
    # (row tile, row, column tile, run of 32, eight in the run, thread, parity)
    cells = padded.reshape(len(padded) // TILE_ROWS, TILE_ROWS, -1, 4, 4, 4, 2).permute(0, 2, 1, 5, 3, 6, 4)
    octets = (cells[..., ::2] | cells[..., 1::2] << 4).contiguous()
    return octets.view(*cells.shape[:2], 32, 16).view(torch.int32)
