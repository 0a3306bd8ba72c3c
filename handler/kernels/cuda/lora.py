"""LoRA for rows of many adapters in two launches. The table holds each adapter's own addresses."""

import triton
import triton.language as tl

from ..interface import ADAPTER_RUN, LORA_ENTRY
from .launching import wait_for_inputs

RUN = tl.constexpr(ADAPTER_RUN)
ENTRY = tl.constexpr(LORA_ENTRY)


@triton.jit
def _entry(table: tl.tensor, runs: tl.tensor, PARTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row of the table, and its run's first row and length."""
    run = runs + 3 * tl.program_id(0)
    return table + ENTRY * (tl.load(run) * PARTS + tl.program_id(1)), tl.load(run + 1), tl.load(run + 2)


@triton.jit(do_not_specialize_on_alignment=["table", "runs"])
def shrink(
    x: tl.tensor,
    middle: tl.tensor,
    table: tl.tensor,
    runs: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """middle[row, part, split] = x[row] times `a`, over one split of the inputs."""
    wait_for_inputs(PDL)
    entry, first, count = _entry(table, runs, PARTS)
    rank = tl.load(entry + 2)
    if count == 0 or rank == 0:
        return
    a = tl.multiple_of(tl.load(entry).to(tl.pointer_type(x.dtype.element_ty)), 16)
    line, inner = tl.arange(0, RUN)[:, None], tl.arange(0, RANK)
    row, split = (first + line).to(tl.int64), tl.program_id(2)
    total = tl.zeros((RUN, RANK), tl.float32)
    for start in range(split * DEPTH, INPUTS, SPLITS * DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        rows = tl.load(x + row * INPUTS + k, (line < count) & (k < INPUTS), 0)
        weights = tl.load(a + inner[:, None] * INPUTS + k, (inner[:, None] < rank) & (k < INPUTS), 0)
        total = tl.dot(rows, tl.trans(weights), total, input_precision="ieee")
    tl.store(middle + ((row * PARTS + tl.program_id(1)) * SPLITS + split) * RANK + inner, total, line < count)


@triton.jit(do_not_specialize_on_alignment=["table", "runs"])
def expand(
    middle: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    runs: tl.tensor,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    SPLITS: tl.constexpr,
    PIECE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add `middle` times `b`, which lies transposed, to a piece of the outputs. Then scale and shift."""
    wait_for_inputs(PDL)
    entry, first, count = _entry(table, runs, PARTS)
    rank, first_output, outputs = tl.load(entry + 2), tl.load(entry + 3), tl.load(entry + 4)
    if count == 0 or tl.program_id(2) * PIECE >= outputs:
        return
    b = tl.load(entry + 1).to(tl.pointer_type(out.dtype.element_ty))
    line, inner = tl.arange(0, RUN)[:, None], tl.arange(0, RANK)
    row = (first + line).to(tl.int64)
    shrunk = tl.zeros((RUN, RANK), tl.float32)
    # `shrink` wrote nothing for a part that has only a scale or a shift.
    own, written = (
        middle + (row * PARTS + tl.program_id(1)) * SPLITS * RANK + inner,
        line < tl.where(rank > 0, count, 0),
    )
    for split in tl.static_range(SPLITS):
        shrunk += tl.load(own + split * RANK, written, 0)
    column = tl.program_id(2) * PIECE + tl.arange(0, PIECE)[None, :]
    weights = tl.load(b + inner[:, None] * outputs + column, (inner[:, None] < rank) & (column < outputs), 0)
    target, inside = out + row * OUTPUTS + first_output + column, (line < count) & (column < outputs)
    before = tl.load(target, inside, 0).to(tl.float32)
    total = tl.dot(shrunk.to(weights.dtype), weights, before, input_precision="ieee")
    scale, shift = tl.load(entry + 5), tl.load(entry + 6)
    if scale != 0:
        total *= tl.load(scale.to(tl.pointer_type(tl.float32)) + column, column < outputs, 0)
    if shift != 0:
        total += tl.load(shift.to(tl.pointer_type(tl.float32)) + column, column < outputs, 0)
    tl.store(target, total, inside)
