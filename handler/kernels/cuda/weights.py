"""The inner loop of every GEMM on a GPU. Weights are widened in registers, so they stay narrow in memory.

`kernels.device_matrix` describes the layouts. The weights are the left operand of each dot: tensor cores can
take that one from registers, and few rows of inputs then waste little.
"""

import triton
import triton.language as tl


@triton.jit
def _nibbles(codes: tl.tensor, row: tl.tensor, inside: tl.tensor, start: tl.tensor, inputs: int) -> tl.tensor:
    """128 columns of 4-bit codes, as int16."""
    first = (row // 8 * tl.cdiv(inputs, 128) + start // 128) * 128 + row % 8 * 16
    words = tl.load(codes + first[:, None] + tl.arange(0, 16)[None, :], inside[:, None], 0)
    pairs = words[:, :, None] >> (4 * tl.arange(0, 4))[None, None, :] & 0x000F000F
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    # From (thread, run of 32, eight in the run, parity) to the order of the columns.
    ordered = tl.permute(tl.reshape(both, (row.shape[0], 4, 4, 4, 2)), (0, 2, 3, 1, 4))
    return tl.reshape(ordered, (row.shape[0], 128))


@triton.jit
def _small_integers(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Floats that exceed `values` by a constant. Setting a mantissa is far quicker than converting."""
    if dtype == tl.bfloat16:
        floats = (values.to(tl.int16) | 0x4300).to(tl.bfloat16, bitcast=True)
    else:
        floats = (values.to(tl.int16) | 0x6400).to(tl.float16, bitcast=True).to(dtype)
    return floats


@triton.jit
def _over_runs(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Repeat each of [rows, runs] for the RUN columns that share it."""
    if values.shape[1] > 1:
        wide = tl.broadcast_to(values[:, :, None], (values.shape[0], values.shape[1], RUN))
        values = tl.reshape(wide, (values.shape[0], values.shape[1] * RUN))
    return values


@triton.jit
def load_weights(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_stride: int,
    row: tl.tensor,
    inside: tl.tensor,
    start: tl.tensor,
    inputs: int,
    dtype: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[row, DEPTH] weights. With GROUP 0, a row has one scale, which is left to `finish`."""
    if FORMAT == "int4":
        piece = _small_integers(_nibbles(codes, row, inside, start, inputs), dtype)
    elif FORMAT == "fp4":
        # The code's bits make a float16 that is 2**14 times too small.
        bits = _nibbles(codes, row, inside, start, inputs) << 12 >> 3 & -0x7200
        piece = (bits.to(tl.float16, bitcast=True) * 16384.0).to(dtype)
    else:
        k = start + tl.arange(0, DEPTH)[None, :]
        piece = tl.load(codes + row[:, None] * inputs + k, inside[:, None] & (k < inputs), 0.0)
        if FORMAT == "fp8" and piece.dtype == tl.int8:
            # The same, 2**8 times too small, for cards that have no FP8 type.
            piece = (piece.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True) * 256.0
        piece = piece.to(dtype)
    if GROUP:
        # With one run of so many rows, Triton has each thread load 64 rows' scales, and spills registers.
        RUN: tl.constexpr = min(GROUP & -GROUP, 32 if row.shape[0] >= 128 else DEPTH, DEPTH)
        column = start + RUN * tl.arange(0, DEPTH // RUN)[None, :]
        place, real = column // GROUP * group_stride + row[:, None], inside[:, None] & (column < inputs)
        if FORMAT == "int4":
            piece -= _over_runs(_small_integers(tl.load(zeros + place, real, 0), dtype), RUN)
        # An 8-bit code's scale may be too small for float16.
        wide: tl.constexpr = tl.float32 if dtype == tl.float16 and FORMAT != "int4" else dtype
        piece = (piece * _over_runs(tl.load(scales + place, real, 0).to(wide), RUN)).to(dtype)
    return piece


@triton.jit
def accumulate(
    x_rows: tl.tensor,
    x_inside: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    group_stride: int,
    row: tl.tensor,
    inside: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    inputs: int,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows of inputs, rows of weights]: the sums over the columns from `first` to `last`."""
    total = tl.zeros((row.shape[0], x_rows.shape[0]), tl.float32)
    for start in range(first, last, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        x = tl.load(x_rows[:, None] + k, x_inside[:, None] & (k < inputs), 0.0)
        piece = load_weights(
            codes, scales, zeros, group_stride, row, inside, start, inputs, x.dtype, FORMAT, GROUP, DEPTH
        )
        # Hopper sums FP8 in few bits, so each dot is added to the total apart.
        total = tl.dot(piece, tl.trans(x), total, input_precision="ieee", max_num_imprecise_acc=DEPTH)
    return tl.trans(total)


@triton.jit
def finish(
    total: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    inside: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    if scales is not None and not GROUP:
        total *= tl.load(scales + row, inside, 0)[None, :]
    if bias is not None:
        total += tl.load(bias + row, inside, 0)[None, :]
    return total
