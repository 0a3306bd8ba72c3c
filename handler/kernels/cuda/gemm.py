"""The GEMMs that cuBLAS does not do, or does slower: one row (GEMV), and quantized weights."""

from typing import Any, NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import made_current
from ..device_matrix import TILE_COLUMNS, DeviceMatrix
from ..formats import FP8
from .launching import device_limits, pdl_options, wait_for_inputs
from .weights import accumulate, finish, load_weights

_MOST_SPLITS = 8


class Tiling(NamedTuple):
    """A program makes `piece` outputs of `rows` rows, and takes `depth` inputs at a time."""

    rows: int
    piece: int
    depth: int
    stages: int

    @classmethod
    def fitted(cls, rows: int, piece: int, depth: int, matrix: DeviceMatrix) -> Self:
        """This tiling, or the nearest smaller one that the card's shared memory holds."""
        limits, size = device_limits(matrix.codes.device), matrix.dtype.itemsize
        # A 4-bit code is counted with its share of a scale and a zero point.
        code_size = 0.75 if matrix.is_tiled else matrix.codes.element_size()
        # Cards that multiply straight from shared memory keep one stage more there.
        in_registers = 0 if limits.capability[0] in (9, 10) else 1
        # Float32 has no tensor cores, and its widened weights pass through shared memory too.
        widened = 4 if size == 4 else 0
        depth, stages = TILE_COLUMNS if matrix.is_tiled else depth, 4

        def needed() -> float:
            return depth * ((stages - in_registers) * (rows * size + piece * code_size) + piece * widened)

        while needed() > 0.95 * limits.shared_memory:
            if stages > 2:
                stages -= 1
            elif not matrix.is_tiled:
                depth //= 2
            else:
                rows, piece = (rows // 2, piece) if rows > piece else (rows, piece // 2)
        return cls(rows, piece, depth, stages)

    def options(self) -> dict[str, int]:
        warps = 8 if self.rows * self.piece >= 128 * 128 else 4
        sizes = {"ROWS": self.rows, "PIECE": self.piece, "DEPTH": self.depth}
        return sizes | {"num_stages": self.stages, "num_warps": warps}


def weight_arguments(matrix: DeviceMatrix) -> tuple[Any, ...]:
    codes, scales = matrix.codes, matrix.scales
    if matrix.format == "fp8" and device_limits(codes.device).capability < (8, 9):
        codes = codes.view(torch.int8)
    tensors = (codes, scales, matrix.zeros, matrix.bias)
    sizes = (0 if scales is None else scales.stride(0), matrix.in_features, matrix.out_features)
    return *tensors, *sizes, matrix.format, matrix.group_size


@triton.jit
def _gemv(
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    output, k = (
        tl.program_id(0).to(tl.int64) * PIECE + tl.arange(0, PIECE)[:, None],
        tl.arange(0, DEPTH)[None, :],
    )
    inside, own = output < OUTPUTS, weights + output * INPUTS + k
    # No kernel writes the weights, so the first of them can be on their way already.
    first = tl.load(own, inside & (k < INPUTS), 0, eviction_policy="evict_first")
    wait_for_inputs(PDL)
    total = first.to(tl.float32) * tl.load(x + k, k < INPUTS, 0).to(tl.float32)
    for start in tl.static_range(DEPTH, INPUTS, DEPTH):
        piece = tl.load(own + start, inside & (k < INPUTS - start), 0, eviction_policy="evict_first")
        total += piece.to(tl.float32) * tl.load(x + start + k, k < INPUTS - start, 0).to(tl.float32)
    total = tl.sum(total, 1, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + output, inside, 0)
    tl.store(out + output, total, inside)


def gemv(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """One row times contiguous [out, in] floats."""
    outputs, inputs = weights.shape
    out = x.new_empty(1, outputs)
    # Enough programs to fill the GPU, and beyond that fewer and larger ones.
    piece, warps = (4, 8) if outputs >= 4096 else (1, 4)
    options = {"num_warps": warps} | pdl_options(x.device)
    with made_current(x.device):
        _gemv[(triton.cdiv(outputs, piece),)](
            x.contiguous(), weights, bias, out, inputs, outputs, piece, 2048, **options
        )
    return out


@triton.jit(do_not_specialize=["rows"])
def _gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    out: tl.tensor,
    partial: tl.tensor,
    rows: int,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    group_stride: int,
    inputs: int,
    outputs: int,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid's second axis splits the inputs (split-K). Then each split writes its sums to `partial`."""
    wait_for_inputs(PDL)
    # Neighbouring programs share their weights, which the cache then holds.
    tiles, split, splits = tl.cdiv(rows, ROWS), tl.program_id(1), tl.num_programs(1)
    line = (tl.program_id(0) % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row = (tl.program_id(0) // tiles).to(tl.int64) * PIECE + tl.arange(0, PIECE)
    real, inside, span = line < rows, row < outputs, tl.cdiv(inputs, DEPTH * splits) * DEPTH
    first, last = split * span, tl.minimum(split * span + span, inputs)
    total = accumulate(
        x + line * inputs, real, codes, scales, zeros, group_stride, row, inside,
        first, last, inputs, FORMAT, GROUP, DEPTH,
    )  # fmt: skip
    if x_scales is not None:
        total *= tl.load(x_scales + line, real, 0)[:, None]
    total = finish(total, scales, None, row, inside, GROUP)
    if split == 0:
        total = finish(total, None, bias, row, inside, GROUP)
    place, wanted = line[:, None] * outputs + row[None, :], real[:, None] & inside[None, :]
    if splits == 1:
        tl.store(out + place, total, wanted)
    else:
        tl.store(partial + split * rows * outputs + place, total, wanted)


@triton.jit(do_not_specialize=["size", "splits"])
def _sum_splits(partial: tl.tensor, out: tl.tensor, size: int, splits: int, PDL: tl.constexpr) -> None:
    wait_for_inputs(PDL)
    place, total = tl.program_id(0) * 512 + tl.arange(0, 512), tl.zeros((512,), tl.float32)
    for split in range(splits):
        total += tl.load(partial + split * size + place, place < size, 0)
    tl.store(out + place, total, place < size)


def tilings(rows: int, matrix: DeviceMatrix) -> list[tuple[Tiling, int]]:
    """The tilings and numbers of splits that are worth timing. Each tiling is compiled at start-up."""
    tall = min(max(16, triton.next_power_of_2(rows)), 128)
    shapes = [(16, 32, 256), (16, 64, 256)] if tall == 16 else [(tall, 64, 128)]
    if tall == 128:
        shapes.append((128, 128, 64))
    found = []
    for shape in shapes:
        tiling = Tiling.fitted(*shape, matrix)
        programs = triton.cdiv(rows, tiling.rows) * triton.cdiv(matrix.out_features, tiling.piece)
        # Split only until each multiprocessor has a few programs.
        most = min(_MOST_SPLITS, 4 * device_limits(matrix.codes.device).multiprocessors // programs)
        found += [(tiling, splits) for splits in (1, 2, 4, 8) if splits <= max(1, most)]
    return found


def gemm(x: Tensor, x_scales: Tensor | None, matrix: DeviceMatrix, tiling: Tiling, splits: int) -> Tensor:
    """Any number of contiguous rows times the matrix. FP8 rows come with their scales."""
    rows, pdl = len(x), pdl_options(x.device)
    out = x.new_empty(rows, matrix.out_features, dtype=matrix.dtype)
    partial = x.new_empty(splits * out.numel() if splits > 1 else 1, dtype=torch.float32)
    grid = (triton.cdiv(rows, tiling.rows) * triton.cdiv(matrix.out_features, tiling.piece), splits)
    with made_current(x.device):
        _gemm[grid](x, x_scales, out, partial, rows, *weight_arguments(matrix), **tiling.options(), **pdl)
        if splits > 1:
            _sum_splits[(triton.cdiv(out.numel(), 512),)](partial, out, out.numel(), splits, **pdl)
    return out


@triton.jit
def _dequantize(
    out: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    group_stride: int,
    inputs: int,
    outputs: int,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64) * 32 + tl.arange(0, 32), tl.program_id(1) * 128
    inside, k = row < outputs, start + tl.arange(0, 128)[None, :]
    dtype: tl.constexpr = out.dtype.element_ty
    piece = load_weights(
        codes, scales, zeros, group_stride, row, inside, start, inputs, dtype, FORMAT, GROUP, 128
    )
    if not GROUP:
        piece *= tl.load(scales + row, inside, 0)[:, None]
    tl.store(out + row[:, None] * inputs + k, piece, inside[:, None] & (k < inputs))


def dequantize(matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    """The [out, in] weights, for cuBLAS, which wins where there are many rows."""
    out = matrix.codes.new_empty(matrix.out_features, matrix.in_features, dtype=dtype)
    with made_current(out.device):
        _dequantize[(triton.cdiv(len(out), 32), triton.cdiv(out.shape[1], 128))](
            out, *weight_arguments(matrix)
        )
    return out


@triton.jit
def _row_to_fp8(
    x: tl.tensor, codes: tl.tensor, scales: tl.tensor, width: int, PADDED: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    values = tl.load(x + row * width + column, column < width, 0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)) / 448, 1e-30)
    tl.store(scales + row, scale)
    tl.store(codes + row * width + column, values / scale, column < width)


def rows_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and [rows, 1] scales."""
    codes, scales = torch.empty_like(x, dtype=FP8), x.new_empty(len(x), 1, dtype=torch.float32)
    padded = triton.next_power_of_2(x.shape[1])
    with made_current(x.device):
        _row_to_fp8[(len(x),)](x, codes, scales, x.shape[1], padded, num_warps=8, **pdl_options(x.device))
    return codes, scales
