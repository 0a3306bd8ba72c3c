"""The depthwise causal convolution. A program takes some channels of one sequence, and owns their state."""

import triton
import triton.language as tl

from .launching import wait_for_inputs


@triton.jit
def causal_conv1d(
    x: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    runs: tl.tensor,
    save_slots: tl.tensor,
    x_stride: int,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    PIECE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    run = runs + 3 * tl.program_id(0)
    first, count, slot = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
    channel = (tl.program_id(1) * PIECE + tl.arange(0, PIECE))[None, :]
    inside, ages = channel < CHANNELS, tl.arange(0, PADDED_WIDTH)[:, None]
    stored = inside & (ages < tl.where((slot >= 0) & (count > 0), WIDTH - 1, 0))
    history = tl.load(states + (slot * (WIDTH - 1) + ages) * CHANNELS + channel, stored, 0).to(tl.float32)
    # Every thread must have read the slot before any saves to it.
    tl.debug_barrier()
    for start in range(0, count, ROWS):
        row = (start + tl.arange(0, ROWS))[:, None]
        wanted = inside & (row < count)
        target = tl.load(save_slots + first + row, row < count, -1).to(tl.int64)
        total = tl.zeros((ROWS, PIECE), tl.float32)
        for tap in tl.static_range(WIDTH):
            seen = row + tap - (WIDTH - 1)
            value = tl.load(x + (first + seen) * x_stride + channel, wanted & (seen >= 0), 0).to(tl.float32)
            for age in tl.static_range(tap, WIDTH - 1):
                earlier = tl.sum(tl.where(ages == age, history, 0.0), 0)[None, :]
                value = tl.where(row + tap == age, earlier, value)
            total += value * tl.load(taps + tap * CHANNELS + channel, inside, 0)
            if tap > 0:
                place = (target * (WIDTH - 1) + tap - 1) * CHANNELS + channel
                tl.store(states + place, value, wanted & (target >= 0))
        if bias is not None:
            total += tl.load(bias + channel, inside, 0)
        if SILU:
            total *= tl.sigmoid(total)
        tl.store(out + (first + row) * CHANNELS + channel, total, wanted)
