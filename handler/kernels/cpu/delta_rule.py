"""The gated delta rule. For each row, with a state S of [key_dim, value_dim]:

    S = decay * S;  S += outer(key, rate * (value - key @ S));  out = query @ S

Columns of S do not affect each other, so it lies in panels of [key_dim, PANEL]. A panel stays in the
first-level cache while a chunk of rows passes over it, and each row needs one pass.
"""

from typing import Any

import numpy as np
from numba import prange

from ..recurrent import L2_NORM_EPS
from .scalars import claim, floats, ints, keep_alive, sigmoid
from .target import PANEL, kernel, routine
from .vectors import VECTOR_BYTES, broadcast, load, multiply, multiply_add, prefetch, store

_CHUNK = 16
# Less than this changes no float32 sum, and would lead to subnormal numbers, which are slow.
_LEAST_LOG_DECAY = -50.0


@routine
def _squares(source: Any, width: int) -> Any:
    total = np.float32(0)
    for index in range(width):
        total += source[index] * source[index]
    return total


@routine
def _normalize(source: Any, target: Any, width: int, length: float) -> None:
    factor = np.float32(length / np.sqrt(_squares(source, width) + L2_NORM_EPS))
    for index in range(width):
        target[index] = source[index] * factor


@routine
def _prepare_row(line: int, row: int, head: int, inputs: Any, shape: Any, parameters: Any) -> None:
    """Fill a line of scratch memory: PANEL floats that start with the gates, then value, query and key."""
    qkv, _, b, a = inputs
    key_heads, value_heads, key_dim, value_dim, padded_dim = shape
    step = np.float64(floats(a[0] + row * a[1])[head]) + floats(parameters[1])[head]
    softplus = step if step > 20 else np.log1p(np.exp(step))
    log_decay = -np.exp(floats(parameters[0])[head]) * softplus
    floats(line)[0] = 0 if log_decay < _LEAST_LOG_DECAY else np.exp(log_decay)
    floats(line)[1] = sigmoid(floats(b[0] + row * b[1])[head])

    start, key_bytes = qkv[0] + row * qkv[1], 4 * key_heads * key_dim
    source, value = floats(start + 2 * key_bytes + 4 * value_dim * head), floats(line + VECTOR_BYTES)
    for index in range(value_dim):
        value[index] = source[index]
    for index in range(value_dim, padded_dim):
        value[index] = 0
    query = start + 4 * key_dim * (head // (value_heads // key_heads))
    target = line + VECTOR_BYTES + 4 * padded_dim
    _normalize(floats(query), floats(target), key_dim, 1 / np.sqrt(key_dim))
    _normalize(floats(query + key_bytes), floats(target + 4 * key_dim), key_dim, 1.0)


@routine
def _advance_panel(source: int, targets: Any, count: int, lines: Any, panel: int, shape: Any) -> None:
    """Pass a chunk over one panel. Each row's output takes the place of its value."""
    key_dim, padded_dim = shape[2], shape[4]
    offset, query_offset = panel * key_dim * VECTOR_BYTES, VECTOR_BYTES + 4 * padded_dim
    key_offset = query_offset + 4 * key_dim
    source += offset
    ahead = source + key_dim * VECTOR_BYTES
    key, recalled = floats(lines[0] + key_offset), broadcast(0)
    for index in range(key_dim):
        recalled = multiply_add(broadcast(key[index]), load(source + index * VECTOR_BYTES), recalled)
    for row in range(count):
        line, target = lines[0] + row * lines[1], targets[row] + offset
        value, decay, rate = line + (1 + panel) * VECTOR_BYTES, floats(line)[0], floats(line)[1]
        delta = multiply_add(broadcast(-rate * decay), recalled, multiply(broadcast(rate), load(value)))
        query, key = floats(line + query_offset), floats(line + key_offset)
        next_key = floats(line + key_offset + (lines[1] if row + 1 < count else 0))
        out = recalled = broadcast(0)
        for index in range(key_dim):
            place = index * VECTOR_BYTES
            if row == 0:
                # Decode is memory-bound, and this pass reads only what is in the cache by now.
                prefetch(ahead + place)
            state = multiply_add(
                broadcast(decay), load(source + place), multiply(broadcast(key[index]), delta)
            )
            store(target + place, state)
            out = multiply_add(broadcast(query[index]), state, out)
            recalled = multiply_add(broadcast(next_key[index]), state, recalled)
        store(value, out)
        source = target


@routine
def _gated_norm(source: Any, gate: Any, weight: Any, target: Any, width: int, eps: float) -> None:
    factor = np.float32(1 / np.sqrt(_squares(source, width) / width + eps))
    for index in range(width):
        target[index] = source[index] * factor * weight[index] * gate[index] * sigmoid(gate[index])


@routine
def _run_heads(
    counter: Any, inputs: Any, out: int, batch: Any, states: int, shape: Any, parameters: Any, eps: float
) -> None:
    runs, sequences, save_slots = batch
    _, heads, key_dim, value_dim, padded_dim = shape
    head_bytes = 4 * key_dim * padded_dim
    line_bytes = VECTOR_BYTES * (1 + (padded_dim + 2 * key_dim + PANEL - 1) // PANEL)
    memory = np.empty((VECTOR_BYTES + head_bytes + _CHUNK * line_bytes) // 4, np.float32)
    address = np.int64(memory.ctypes.data)
    # The state of the rows that save none.
    scratch = address + -address % VECTOR_BYTES
    lines, targets = (scratch + head_bytes, line_bytes), np.empty(_CHUNK, np.int64)
    item = claim(counter)
    while item < sequences * heads:
        run, head = ints(runs + 12 * (item // heads)), item % heads
        first, stop, source = run[0], run[0] + run[1], states + (run[2] * heads + head) * head_bytes
        if run[2] < 0 and run[1]:
            source = scratch
            for place in range(0, head_bytes, VECTOR_BYTES):
                store(scratch + place, broadcast(0))
        for start in range(first, stop, _CHUNK):
            count = min(_CHUNK, stop - start)
            for row in range(count):
                _prepare_row(lines[0] + row * line_bytes, start + row, head, inputs, shape, parameters)
                slot = ints(save_slots)[start + row]
                targets[row] = scratch if slot < 0 else states + (slot * heads + head) * head_bytes
            for panel in range((value_dim + PANEL - 1) // PANEL):
                _advance_panel(source, targets, count, lines, panel, shape)
            source = targets[count - 1]
            for row in range(start, start + count):
                gate = floats(inputs[1][0] + row * inputs[1][1] + 4 * value_dim * head)
                result = floats(lines[0] + (row - start) * line_bytes + VECTOR_BYTES)
                target = floats(out + 4 * value_dim * (row * heads + head))
                _gated_norm(result, gate, floats(parameters[2]), target, value_dim, eps)
        item = claim(counter)
    keep_alive(memory)


@kernel
def gated_delta_rule(
    inputs: Any, out: int, batch: Any, states: int, shape: Any, parameters: Any, eps: float, threads: int
) -> None:
    """`inputs` is (address, row bytes) of qkv, z, b and a. `parameters` is a_log, dt_bias and the norm's."""
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        pairs = (inputs[0:2], inputs[2:4], inputs[4:6], inputs[6:8])
        _run_heads(counter, pairs, out, batch, states, shape, parameters, eps)
