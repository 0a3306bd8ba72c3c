"""The operations that work on each float32 row alone."""

from typing import Any

import numpy as np
from numba import prange

from .scalars import floats, sigmoid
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
def _add_row(target: Any, update: Any, width: int) -> None:
    for index in range(width):
        target[index] += update[index]


@kernel
def add_and_norm(
    residual: int, update: int, weight: int, out: int, rows: int, width: int, eps: float
) -> None:
    for row in prange(rows):
        offset = 4 * width * np.int64(row)
        if update:
            _add_row(floats(residual + offset), floats(update + offset), width)
        norm_row(floats(residual + offset), floats(weight), floats(out + offset), width, eps)


@routine
def _gate_row(gates: Any, ups: Any, target: Any, width: int, linear: Any, cubic: Any) -> None:
    for index in range(width):
        x = gates[index]
        target[index] = x * sigmoid(x * (linear + cubic * x * x)) * ups[index]


@kernel
def gate(gate_and_up: int, out: int, rows: int, width: int, linear: float, cubic: float) -> None:
    for row in prange(rows):
        gates = gate_and_up + 8 * width * np.int64(row)
        target = floats(out + 4 * width * np.int64(row))
        _gate_row(
            floats(gates), floats(gates + 4 * width), target, width, np.float32(linear), np.float32(cubic)
        )
