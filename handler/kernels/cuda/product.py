"""A product of few rows, which is bound by reading the weights. They may be 8-bit."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["rows"])
def few_rows(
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
    if scales is not None:
        total *= tl.load(scales + output, inside, 0)
    if bias is not None:
        total += tl.load(bias + output, inside, 0)
    tl.store(out + row[None, :] * OUTPUTS + output, total, inside & (row[None, :] < rows))
