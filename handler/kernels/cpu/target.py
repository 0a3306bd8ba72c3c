"""What the CPU that Numba compiles for can do, and how kernels are compiled and run on it."""

import platform
import threading
from collections.abc import Callable
from typing import Any

import numba
import torch

from .numba_internals import cache_by_content, cpu_features, read_sources

_FEATURES = cpu_features()

HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_BFLOAT16_DOT = "+avx512bf16" in _FEATURES
HAS_FLOAT16_LOADS = "+f16c" in _FEATURES or platform.machine() in ("arm64", "aarch64")

# LLVM splits these vectors where registers are narrower.
LANES = 16 if HAS_AVX512 else 8
# A tile is TILE_ROWS x PANEL outputs: as many sums as fit in the registers beside their operands.
PANEL = 2 * LANES
TILE_ROWS = 12 if HAS_AVX512 else 6

# Sums may be reordered, but NaN and infinity must survive, so that a broken model is noticed.
_FASTMATH = {"reassoc", "contract", "arcp", "nsz"}
_OPTIONS = {"fastmath": _FASTMATH, "error_model": "numpy", "nogil": True, "no_cfunc_wrapper": True}


def routine(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function that only kernels and other routines call."""
    read_sources(function.__module__)
    compiled: Callable[..., Any] = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
    return compiled


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """It leaves every store to a routine: in parallel code, Numba drops stores through pointers as dead."""
    compiled: Callable[..., Any] = cache_by_content(numba.njit(parallel=True, **_OPTIONS), function)
    return compiled


_this_thread = threading.local()


def thread_count() -> int:
    """Torch's thread count, which Numba is made to follow: the two share one OpenMP pool."""
    count = torch.get_num_threads()
    if getattr(_this_thread, "count", None) != count:
        numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
        # Starting Numba's pool resets the OpenMP default that torch reads.
        torch.set_num_threads(count)
        _this_thread.count = count
    return count
