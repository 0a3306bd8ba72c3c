"""The operations that work on each row alone. They compute in float32."""

import triton
import triton.language as tl

from .launching import wait_for_inputs


@triton.jit
def fused_add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: float,
    update_scale: float,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    column = tl.arange(0, PADDED)
    inside, place = column < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + column
    scales = tl.load(weight + column, inside, 0)
    wait_for_inputs(PDL)
    x = tl.load(residual + place, inside, 0)
    if update is not None:
        x = (x + tl.load(update + place, inside, 0).to(tl.float32) * update_scale).to(x.dtype)
        tl.store(residual + place, x, inside)
    x = x.to(tl.float32)
    tl.store(out + place, x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * scales, inside)


@triton.jit
def act_and_mul(
    gate_and_up: tl.tensor,
    out: tl.tensor,
    linear: float,
    cubic: float,
    WIDTH: tl.constexpr,
    PIECE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    inside, gates = column < WIDTH, gate_and_up + 2 * WIDTH * row + column
    x, up = tl.load(gates, inside, 0).to(tl.float32), tl.load(gates + WIDTH, inside, 0).to(tl.float32)
    tl.store(out + WIDTH * row + column, x * tl.sigmoid(x * (linear + cubic * x * x)) * up, inside)
