"""The gated delta rule. A program keeps some values' part of one head's state in registers, in float32."""

import triton
import triton.language as tl

from .launching import wait_for_inputs


@triton.jit
def _unit(address: tl.tensor, inside: tl.tensor, eps: float) -> tl.tensor:
    x = tl.load(address, inside, 0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + eps)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away most of a small number, which a slow decay depends on.
    return tl.maximum(x, 0.0) + tl.where(small < 2e-3, small - small * small / 2, tl.log(1 + small))


@triton.jit
def recur(
    qkv: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    runs: tl.tensor,
    save_slots: tl.tensor,
    qkv_stride: int,
    b_stride: int,
    a_stride: int,
    slot_stride: int,
    head_stride: int,
    eps: float,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row at a time. `out` is [rows, VALUE_HEADS, VALUE_DIM], before the norm."""
    head = tl.program_id(1)
    speed, step_bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    wait_for_inputs(PDL)
    run = runs + 3 * tl.program_id(2)
    first, count, slot = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
    keys = tl.arange(0, PADDED_KEY_DIM)[None, :]
    values = (tl.program_id(0) * VALUES + tl.arange(0, VALUES))[:, None]
    is_key, is_value = keys < KEY_DIM, values < VALUE_DIM
    states += head * head_stride + values * KEY_DIM + keys
    stored = is_value & (keys < tl.where((slot >= 0) & (count > 0), KEY_DIM, 0))
    state = tl.load(states + slot * slot_stride, stored, 0)
    key_head = head // (VALUE_HEADS // KEY_HEADS)
    for index in range(count):
        row = first + index
        line = qkv + row * qkv_stride
        query = _unit(line + key_head * KEY_DIM + keys, is_key, eps) * KEY_DIM**-0.5
        key = _unit(line + (KEY_HEADS + key_head) * KEY_DIM + keys, is_key, eps)
        value = tl.load(line + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + values, is_value, 0)
        rate = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
        step = _softplus(tl.load(a + row * a_stride + head).to(tl.float32) + step_bias)
        target = tl.load(save_slots + row).to(tl.int64)
        state *= tl.exp(-speed * step)
        state += rate * (value.to(tl.float32) - tl.sum(state * key, 1, keep_dims=True)) * key
        result = tl.sum(state * query, 1, keep_dims=True)
        tl.store(out + (row * VALUE_HEADS + head) * VALUE_DIM + values, result, is_value)
        if target >= 0:
            tl.store(states + target * slot_stride, state, is_key & is_value)


@triton.jit
def gated_rms_norm(
    x: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    z_stride: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    PIECE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """PIECE heads of one row."""
    column, row = tl.arange(0, PADDED_DIM)[None, :], tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * PIECE + tl.arange(0, PIECE))[:, None]
    inside, place = (column < DIM) & (head < HEADS), head * DIM + column
    scales = tl.load(weight + column, column < DIM, 0)
    wait_for_inputs(PDL)
    values = tl.load(x + row * HEADS * DIM + place, inside, 0)
    gate = tl.load(z + row * z_stride + place, inside, 0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + eps) * scales
    tl.store(out + row * HEADS * DIM + place, values * gate * tl.sigmoid(gate), inside)
