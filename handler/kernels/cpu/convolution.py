"""The depthwise causal convolution. A thread takes some channels of one sequence at a time."""

from typing import Any

import numpy as np
from numba import prange

from .scalars import claim, floats, ints, keep_alive, sigmoid
from .target import kernel, routine

_CHANNELS = 512


@routine
def _copy(source: int, target: Any, count: int) -> None:
    """The address 0 stands for zeros."""
    if source:
        for index in range(count):
            target[index] = floats(source)[index]
    else:
        for index in range(count):
            target[index] = 0


@routine
def _convolve(x: Any, out: int, run: Any, save_slots: Any, layer: Any, first: int, history: int) -> None:
    taps, bias, states, width, channels, silu = layer
    count, row_bytes = min(_CHANNELS, channels - first), 4 * channels
    states, slot_bytes = states + 4 * first, (width - 1) * row_bytes
    # A copy, because an early row may save to the slot that later rows still need.
    for age in range(width - 1):
        source = states + run[2] * slot_bytes + age * row_bytes if run[2] >= 0 else 0
        _copy(source, floats(history + 4 * _CHANNELS * age), count)
    for row in range(run[0], run[0] + run[1]):
        total, slot = floats(out + row * row_bytes + 4 * first), save_slots[row]
        _copy(bias + 4 * first if bias else 0, total, count)
        for tap in range(width):
            seen = row + tap - (width - 1)
            source = x[0] + seen * x[1] + 4 * first
            if seen < run[0]:
                source = history + 4 * _CHANNELS * (row - run[0] + tap)
            inputs, weights = floats(source), floats(taps + tap * row_bytes + 4 * first)
            for index in range(count):
                total[index] += inputs[index] * weights[index]
            if slot >= 0 and tap:
                _copy(source, floats(states + slot * slot_bytes + (tap - 1) * row_bytes), count)
        for index in range(count if silu else 0):
            total[index] *= sigmoid(total[index])


@routine
def _convolve_runs(counter: Any, x: Any, out: int, batch: Any, layer: Any) -> None:
    runs, sequences, save_slots = batch
    history, pieces = np.empty(layer[3] * _CHANNELS, np.float32), (layer[4] + _CHANNELS - 1) // _CHANNELS
    item = claim(counter)
    while item < sequences * pieces:
        run, first = ints(runs + 12 * (item // pieces)), item % pieces * _CHANNELS
        if run[1]:
            _convolve(x, out, run, ints(save_slots), layer, first, np.int64(history.ctypes.data))
        item = claim(counter)
    keep_alive(history)


@kernel
def causal_conv1d(x: Any, out: int, batch: Any, layer: Any, threads: int) -> None:
    """`x` is (address, row bytes). The routines name the other tuples' parts."""
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        _convolve_runs(counter, x, out, batch, layer)
