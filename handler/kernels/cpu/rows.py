"""The operations that work on each float32 row alone. One row is done sooner than other threads are woken."""

from typing import Any

import numpy as np
from numba import prange

from .scalars import floats, normal_cdf, sigmoid
from .target import kernel, routine


@routine
def norm_row(source: Any, weight: Any, target: Any, width: int, eps: float) -> None:
    squares = np.float32(0)
    for index in range(width):
        squares += source[index] * source[index]
    factor = np.float32(1 / np.sqrt(squares / width + eps))
    for index in range(width):
        target[index] = source[index] * factor * weight[index]


@routine
def _fused_add_rms_norm_row(addresses: Any, row: int, width: int, eps: float, update_scale: float) -> None:
    residual, update, weight, out = addresses
    offset, scale = 4 * width * row, np.float32(update_scale)
    total, addend = floats(residual + offset), floats(update + offset)
    for index in range(width if update else 0):
        total[index] += addend[index] * scale
    norm_row(total, floats(weight), floats(out + offset), width, eps)


@kernel
def fused_add_rms_norm(
    residual: int, update: int, weight: int, out: int, rows: int, width: int, eps: float, update_scale: float
) -> None:
    if rows == 1:
        _fused_add_rms_norm_row((residual, update, weight, out), 0, width, eps, update_scale)
    else:
        for row in prange(rows):
            _fused_add_rms_norm_row((residual, update, weight, out), np.int64(row), width, eps, update_scale)


@routine
def _act_and_mul_row(gate_and_up: int, out: int, row: int, width: int, linear: Any, cubic: Any) -> None:
    gates, ups = floats(gate_and_up + 8 * width * row), floats(gate_and_up + 8 * width * row + 4 * width)
    target = floats(out + 4 * width * row)
    for index in range(width):
        x = gates[index]
        target[index] = x * sigmoid(x * (linear + cubic * x * x)) * ups[index]


@kernel
def act_and_mul(gate_and_up: int, out: int, rows: int, width: int, linear: float, cubic: float) -> None:
    if rows == 1:
        _act_and_mul_row(gate_and_up, out, 0, width, np.float32(linear), np.float32(cubic))
    else:
        for row in prange(rows):
            _act_and_mul_row(gate_and_up, out, np.int64(row), width, np.float32(linear), np.float32(cubic))


@routine
def _fused_add_layer_norm_row(
    residual: Any, total: Any, weight: Any, bias: Any, width: int, eps: float
) -> None:
    mean = squares = np.float32(0)
    for index in range(width):
        total[index] += residual[index]
        mean += total[index]
    mean /= np.float32(width)
    for index in range(width):
        squares += (total[index] - mean) * (total[index] - mean)
    factor = np.float32(1 / np.sqrt(squares / width + eps))
    for index in range(width):
        total[index] = (total[index] - mean) * factor * weight[index] + bias[index]


@kernel
def fused_add_layer_norm(
    residual: int, update: int, weight: int, bias: int, rows: int, width: int, eps: float
) -> None:
    for row in prange(rows):
        offset = 4 * width * np.int64(row)
        _fused_add_layer_norm_row(
            floats(residual + offset), floats(update + offset), floats(weight), floats(bias), width, eps
        )


@routine
def _gelu_row(row: Any, width: int) -> None:
    for index in range(width):
        row[index] *= normal_cdf(row[index])


@kernel
def gelu(x: int, rows: int, width: int) -> None:
    for row in prange(rows):
        _gelu_row(floats(x + 4 * width * np.int64(row)), width)
