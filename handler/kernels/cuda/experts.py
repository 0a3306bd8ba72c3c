"""Experts on a GPU: two grouped GEMMs over tiles of (token, expert) pairs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import made_current
from ..device_matrix import DeviceMatrix
from ..gating import Gate
from .gemm import Tiling, weight_arguments
from .launching import pdl_options, wait_for_inputs
from .weights import accumulate, finish


@triton.jit(do_not_specialize=["pairs"])
def _sort(
    chosen: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    pairs: int,
    experts: int,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program lists one expert's pairs in `order`, and its tiles as (expert, first place, rows).

    It needs no other program's result: an expert with `before` pairs ahead of it owns the tiles from
    `before // ROWS + expert` on, which are always enough. Those that it does not need get no rows.
    """
    wait_for_inputs(PDL)
    expert, lane = tl.program_id(0), tl.arange(0, 1024)
    before = 0
    for start in range(0, pairs, 1024):
        choice = _choices(chosen, start + lane, pairs, experts)
        before += tl.sum((choice < expert).to(tl.int32))
    end = before
    for start in range(0, pairs, 1024):
        own = (_choices(chosen, start + lane, pairs, experts) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(own, 0) - 1, start + lane, own > 0)
        end += tl.sum(own)
    count = end // ROWS - before // ROWS + 1
    for start in range(0, count, 1024):
        index = start + lane
        tile, place = tiles + 3 * (before // ROWS + expert + index), before + index * ROWS
        tl.store(tile, expert, index < count)
        tl.store(tile + 1, place, index < count)
        tl.store(tile + 2, tl.minimum(end - place, ROWS), index < count)


@triton.jit
def _choices(chosen: tl.tensor, pair: tl.tensor, pairs: int, experts: int) -> tl.tensor:
    # The choices of a padding row may be anything.
    choice = tl.minimum(tl.maximum(tl.load(chosen + pair, pair < pairs, 0), 0), experts - 1)
    return tl.where(pair < pairs, choice, experts).to(tl.int32)


@triton.jit(do_not_specialize=["pairs"])
def _grouped_gemm(
    x: tl.tensor,
    out: tl.tensor,
    chosen: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    shares: tl.tensor,
    pairs: int,
    experts: int,
    linear: float,
    cubic: float,
    limit: float,
    offset: float,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    group_stride: int,
    inputs: int,
    outputs: int,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Without `shares`, it reads tokens and applies the gate. With them, it reads pairs and weighs them."""
    wait_for_inputs(PDL)
    pieces, line = tl.cdiv(outputs, PIECE), tl.arange(0, ROWS)
    tile, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    if tiles is None:
        expert, count, pair = _choices(chosen, tile, pairs, experts), 1, tile + 0 * line
    else:
        expert, count = tl.load(tiles + 3 * tile), tl.load(tiles + 3 * tile + 2)
        pair = tl.load(order + tl.load(tiles + 3 * tile + 1) + line, line < count, 0)
    pair = pair.to(tl.int64)
    if count > 0:
        real, output = line < count, piece * PIECE + tl.arange(0, PIECE)
        inside, row = output < outputs, expert.to(tl.int64) * outputs
        if shares is None:
            # Each gate is computed beside its `up`.
            row, x_rows = row + output // 2 + output % 2 * (outputs // 2), x + pair // TOP_K * inputs
        else:
            row, x_rows = row + output, x + pair * inputs
        total = accumulate(
            x_rows, real, codes, scales, zeros, group_stride, row, inside,
            0, inputs, inputs, FORMAT, GROUP, DEPTH,
        )  # fmt: skip
        total = finish(total, scales, bias, row, inside, GROUP)
        if shares is None:
            gate, up = tl.split(tl.reshape(total, (ROWS, PIECE // 2, 2)))
            gate = tl.where(gate > limit, limit, gate)
            up = tl.where(up > limit, limit, tl.where(up < -limit, -limit, up))
            gated = gate * tl.sigmoid(gate * (linear + cubic * gate * gate)) * (up + offset)
            column, width = piece * (PIECE // 2) + tl.arange(0, PIECE // 2)[None, :], outputs // 2
            tl.store(out + pair[:, None] * width + column, gated, real[:, None] & (column < width))
        else:
            total *= tl.load(shares + pair, real, 0)[:, None]
            tl.store(out + pair[:, None] * outputs + output[None, :], total, real[:, None] & inside[None, :])


def tilings(pairs: int, down: DeviceMatrix) -> list[Tiling]:
    """The tilings that are worth timing for this many pairs."""
    typical = triton.next_power_of_2(-(-2 * pairs // down.experts))
    if typical <= 16:
        shapes = [(16, 32, 256), (16, 64, 128)]
    else:
        shapes = [(32, 64, 128), (64, 128, 64)] if typical <= 64 else [(64, 128, 64), (128, 128, 64)]
    return [Tiling.fitted(*shape, down) for shape in shapes]


def run_experts(
    x: Tensor,
    chosen: Tensor,
    shares: Tensor,
    gate_up: DeviceMatrix,
    down: DeviceMatrix,
    gate: Gate,
    tiling: Tiling,
) -> Tensor:
    """Each row of `x` through its `chosen` experts, summed by their `shares`."""
    x, chosen, shares = x.contiguous(), chosen.contiguous(), shares.contiguous()
    (tokens, top_k), experts, pdl = chosen.shape, down.experts, pdl_options(x.device)
    pairs = count = tokens * top_k
    inner, out = x.new_empty(pairs, down.in_features), x.new_empty(pairs, down.out_features)
    order = tiles = None
    with made_current(x.device):
        # Where few pairs share an expert, each is its own tile, and nothing is sorted.
        if tokens > 1 and 2 * pairs > experts:
            count = pairs // tiling.rows + experts
            order, tiles = (chosen.new_empty(size, dtype=torch.int32) for size in (pairs, 3 * count))
            _sort[(experts,)](chosen, order, tiles, pairs, experts, tiling.rows, **pdl)
        for source, target, matrix, weighing in ((x, inner, gate_up, None), (inner, out, down, shares)):
            _grouped_gemm[(count * triton.cdiv(matrix.out_features, tiling.piece),)](
                *(source, target, chosen, order, tiles, weighing, pairs, experts, *gate),
                *weight_arguments(matrix),
                TOP_K=top_k,
                **tiling.options(),
                **pdl,
            )
    return out if top_k == 1 else out.view(tokens, top_k, -1).sum(1)
