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
def _inverse(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle. Each level doubles the finished diagonal blocks."""
    t, s = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(t == s, 1.0, tl.where((t ^ s) == 1, -lower, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((t ^ s) >> level == 1, lower, 0.0)
        inverse -= tl.dot(
            tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
        )
    return inverse


@triton.jit
def _advance_chunk(
    state: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    rate: tl.tensor,
    log_decay: tl.tensor,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`portable_recurrent._advance` for one head. The state is [keys, values]; the rest is by row."""
    t, s = tl.arange(0, 1 << LEVELS)[:, None], tl.arange(0, 1 << LEVELS)[None, :]
    # A masked sum, as Triton 3.6 cannot compile a cumsum of one column.
    since_start = tl.exp(tl.sum(tl.where(t <= s, log_decay, 0.0), 0))[:, None]
    until_end = tl.exp(tl.sum(tl.where(t > s, log_decay, 0.0), 0))[:, None]
    between = tl.where(t >= s, tl.exp(tl.cumsum(tl.where(t > s, log_decay, 0.0), 0)), 0.0)
    overlaps = tl.where(t > s, rate * between * tl.dot(key, tl.trans(key), input_precision=PRECISION), 0.0)
    errors = rate * (value - since_start * tl.dot(key, state, input_precision=PRECISION))
    deltas = tl.dot(_inverse(overlaps, LEVELS, PRECISION), errors, input_precision=PRECISION)
    weights = between * tl.dot(query, tl.trans(key), input_precision=PRECISION)
    out = since_start * tl.dot(query, state, input_precision=PRECISION)
    out += tl.dot(weights, deltas, input_precision=PRECISION)
    update = tl.dot(tl.trans(key), deltas * until_end, input_precision=PRECISION)
    return out, state * tl.exp(tl.sum(log_decay)) + update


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
    SHORT_RUN: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUES: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` is [rows, VALUE_HEADS, VALUE_DIM], before the norm. It takes up to 2**LEVELS rows at a time.

    With a SHORT_RUN, two launches share the work: sequences of at most that many rows go one row at a time.
    """
    head = tl.program_id(1)
    speed, step_bias = tl.exp(tl.load(a_log + head)), tl.load(dt_bias + head)
    wait_for_inputs(PDL)
    run = runs + 3 * tl.program_id(2)
    first, count, slot = tl.load(run).to(tl.int64), tl.load(run + 1), tl.load(run + 2).to(tl.int64)
    if SHORT_RUN > 0:
        count = tl.where(count <= SHORT_RUN if LEVELS == 0 else count > SHORT_RUN, count, 0)
    keys, values = tl.arange(0, PADDED_KEY_DIM), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    is_key, is_value = keys[None, :] < KEY_DIM, values < VALUE_DIM
    states += head * head_stride + values[:, None] * KEY_DIM + keys[None, :]
    stored = is_value[:, None] & (keys[None, :] < tl.where((slot >= 0) & (count > 0), KEY_DIM, 0))
    state = tl.load(states + slot * slot_stride, stored, 0)
    query_place = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + keys[None, :]
    key_place, value_place = query_place + KEY_HEADS * KEY_DIM, head * VALUE_DIM + values
    if LEVELS == 0:
        for index in range(count):
            row = first + index
            line = qkv + row * qkv_stride
            query, key = _unit(line + query_place, is_key, eps), _unit(line + key_place, is_key, eps)
            value = tl.load(line + 2 * KEY_HEADS * KEY_DIM + value_place, is_value, 0).to(tl.float32)
            rate = tl.sigmoid(tl.load(b + row * b_stride + head).to(tl.float32))
            step = _softplus(tl.load(a + row * a_stride + head).to(tl.float32) + step_bias)
            target = tl.load(save_slots + row).to(tl.int64)
            state *= tl.exp(-speed * step)
            state += (rate * (value - tl.sum(state * key, 1)))[:, None] * key
            result = tl.sum(state * query, 1) * KEY_DIM**-0.5
            tl.store(out + row * VALUE_HEADS * VALUE_DIM + value_place, result, is_value)
            if target >= 0:
                tl.store(states + target * slot_stride, state, is_value[:, None] & is_key)
    else:
        offsets, columns = tl.arange(0, 1 << LEVELS)[:, None], tl.trans(state)
        while count > 0:
            row = first + offsets
            targets = tl.load(save_slots + row, offsets < count, -1)
            # A chunk ends at the first row that saves. Rows past its end are zeros, which change nothing.
            length = tl.min(tl.where(targets >= 0, offsets + 1, tl.minimum(count, 1 << LEVELS)))
            line, real = qkv + row * qkv_stride, offsets < length
            query, key = (
                _unit(line + query_place, real & is_key, eps),
                _unit(line + key_place, real & is_key, eps),
            )
            wanted = real & is_value[None, :]
            value = tl.load(line + 2 * KEY_HEADS * KEY_DIM + value_place[None, :], wanted, 0).to(tl.float32)
            rate = tl.sigmoid(tl.load(b + row * b_stride + head, real, 0).to(tl.float32))
            step = _softplus(tl.load(a + row * a_stride + head, real, 0).to(tl.float32) + step_bias)
            log_decay = tl.where(real, -speed * step, 0.0)
            result, columns = _advance_chunk(columns, query, key, value, rate, log_decay, LEVELS, PRECISION)
            tl.store(
                out + row * VALUE_HEADS * VALUE_DIM + value_place[None, :], result * KEY_DIM**-0.5, wanted
            )
            target = tl.max(tl.where(real, targets, -1)).to(tl.int64)
            if target >= 0:
                tl.store(states + target * slot_stride, tl.trans(columns), is_value[:, None] & is_key)
            first, count = first + length, count - length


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
