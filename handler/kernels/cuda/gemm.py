"""The products that cuBLAS does not do, or does slower: one row, and 8-bit weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...devices import made_current
from .launching import pdl_options, wait_for_inputs

MAX_INT8_ROWS = 128


@triton.jit
def _finish(
    total: tl.tensor, scales: tl.tensor, bias: tl.tensor, output: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if scales is not None:
        total *= tl.load(scales + output, inside, 0)
    if bias is not None:
        total += tl.load(bias + output, inside, 0)
    return total


@triton.jit
def _one_row(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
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
    tl.store(out + output, _finish(tl.sum(total, 1, keep_dims=True), scales, bias, output, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def _few_rows(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program makes PIECE outputs of every row."""
    output = tl.program_id(0).to(tl.int64) * PIECE + tl.arange(0, PIECE)[:, None]
    row, inside = tl.arange(0, ROWS), output < OUTPUTS
    total = tl.zeros((PIECE, ROWS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + row[:, None] * INPUTS + k, (row[:, None] < rows) & (k < INPUTS), 0)
        piece = tl.load(weights + output * INPUTS + k, inside & (k < INPUTS), 0)
        total = tl.dot(piece.to(inputs.dtype), tl.trans(inputs), total, input_precision="ieee")
    total = _finish(total, scales, bias, output, inside)
    tl.store(out + row[None, :] * OUTPUTS + output, total, inside & (row[None, :] < rows))


def multiply(x: Tensor, weights: Tensor, scales: Tensor | None, bias: Tensor | None) -> Tensor:
    """`x` times contiguous [out, in] weights, each output times its scale. For up to MAX_INT8_ROWS rows."""
    rows, (outputs, inputs) = len(x), weights.shape
    out = x.new_empty(rows, outputs)
    tensors = (x.contiguous(), weights, scales, bias, out)
    with made_current(x.device):
        if rows == 1 and scales is None:
            # Enough programs to fill the GPU, and beyond that fewer and larger ones.
            piece, warps = (4, 8) if outputs >= 4096 else (1, 4)
            grid = (triton.cdiv(outputs, piece),)
            _one_row[grid](*tensors, inputs, outputs, piece, 2048, num_warps=warps, **pdl_options(x.device))
        else:
            padded = max(16, triton.next_power_of_2(rows))
            depth = min(256, 16384 // (padded * x.element_size()))
            _few_rows[(triton.cdiv(outputs, 32),)](
                *tensors, rows, inputs, outputs, padded, 32, depth, num_stages=4
            )
    return out


@triton.jit
def _unpack_int4(
    packed: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    WORDS: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    """One tile's 8 rows, and RUNS runs of 32 columns. The axes are (row, run, column in the run)."""
    tile, line = tl.program_id(0).to(tl.int64), tl.arange(0, 8)[:, None, None]
    run, column = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[None, :, None], tl.arange(0, 32)[None, None, :]
    inside, row = run < INPUTS // 32, tile * 8 + line
    word = tile * INPUTS + ((run // WORDS * 8 + line) * 4 + column % 8 // 2) * WORDS + run % WORDS
    codes = tl.load(packed + word, inside, 0) >> (column % 2 * 16 + column // 8 * 4) & 15
    group = row * (INPUTS // GROUP) + run * 32 // GROUP
    weights = (codes - tl.load(zeros + group, inside, 0)) * tl.load(scales + group, inside, 0).to(tl.float32)
    tl.store(out + row * INPUTS + run * 32 + column, weights, inside)


def unpack_int4(packed: Tensor, scales: Tensor, zeros: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    """Dense weights from the layout of torch's int4 kernel. `scales` and `zeros` are [out, groups]."""
    out = scales.new_empty(len(scales), scales.shape[1] * group, dtype=dtype)
    with made_current(out.device):
        grid = (len(packed), triton.cdiv(out.shape[1], 32 * 16))
        _unpack_int4[grid](packed, scales, zeros, out, out.shape[1], group, packed.shape[3], 16)
    return out
