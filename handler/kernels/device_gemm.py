"""Multiplying by a quantized `DeviceMatrix`, in whichever way is quickest on this GPU for so many rows."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.nn.functional import linear

from ..torch_internals import fp8_mm, int4_mm
from .autotune import can_time, fastest
from .backends import triton_gemm
from .device_matrix import TILE_COLUMNS, TILE_ROWS, DeviceMatrix
from .formats import FP8

Way = Callable[[Tensor], Tensor]

# Each number of rows stands for all above the one before. The last also stands for any more.
_ROW_COUNTS = (1, 8, 16, 32, 64, 128, 256, 512, 2048)
# These bound the memory that timing takes, which matters for a vocabulary's outputs.
_MOST_TIMED_OUTPUTS = 2**25
_MOST_TIMED_WEIGHT_ROWS = 1024
# The time of torch's int4 kernel grows with the rows, so it never wins above this.
_MOST_INT4_MM_ROWS = 256

_rounding = ContextVar("rounding", default=True)


@contextmanager
def unrounded_inputs() -> Iterator[None]:
    """For comparing two ways to run a model. Rounding to FP8 sets right ones a tenth apart, or more."""
    before = _rounding.set(False)
    try:
        yield
    finally:
        _rounding.reset(before)


class DeviceGemm:
    """The first call times the ways for every number of rows, so that no later one has to."""

    def __init__(self, matrix: DeviceMatrix) -> None:
        self.matrix, self._device = matrix, matrix.codes.device
        self._triton = triton_gemm(self._device)
        self._chosen: list[Way] = []
        # Decided by the card alone, so that a row is rounded in the same way whatever rows are beside it.
        self.rounds_inputs = (
            matrix.fp8_inputs
            and (matrix.format, matrix.group_size, matrix.dtype) == ("fp8", 0, torch.bfloat16)
            and matrix.in_features % 16 == matrix.out_features % 16 == 0
            and _has_fp8_tensor_cores(self._device)
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return self._dequantizing(x)
        if not self._chosen and can_time(self._device):
            self._chosen = [self._choose(rows) for rows in _ROW_COUNTS]
            if self._int4_mm in self._chosen:
                # What it keeps must not first be made inside a CUDA graph.
                self._int4_mm(x[:1].contiguous())
        size = min(bisect_left(_ROW_COUNTS, len(x)), len(_ROW_COUNTS) - 1)
        way = self._chosen[size] if self._chosen else next(iter(self.ways(len(x)).values()))
        if self.rounds_inputs and not _rounding.get():
            way = self._dequantizing
        # A CPU computes in the inputs' type, which may be wider than the model's.
        return way((x if x.is_cpu else x.to(self.matrix.dtype)).contiguous())

    def ways(self, rows: int) -> dict[Hashable, Way]:
        """PyTorch's own way comes first."""
        matrix, triton = self.matrix, self._triton
        ways: dict[Hashable, Way] = {"torch": self._fp8_mm if self.rounds_inputs else self._dequantizing}
        whole_tiles = matrix.in_features % TILE_COLUMNS == matrix.out_features % TILE_ROWS == 0
        known_groups = matrix.group_size in (32, 64) or matrix.group_size % TILE_COLUMNS == 0
        if matrix.format == "int4" and whole_tiles and known_groups and rows <= _MOST_INT4_MM_ROWS:
            ways["int4_mm"] = self._int4_mm
        for tiling, splits in triton.tilings(rows, matrix) if triton else ():
            ways[tiling, splits] = functools.partial(self._fused, tiling=tiling, splits=splits)
        return ways

    def dense(self, dtype: torch.dtype) -> Tensor:
        """The [out, in] weights."""
        ways = {"torch": _unpacked} | ({"triton": self._triton.dequantize} if self._triton else {})
        sample = self.matrix.first_rows(_MOST_TIMED_WEIGHT_ROWS)
        trials = {name: functools.partial(way, sample, dtype) for name, way in ways.items()}
        return ways[fastest(("dequantize", sample.kind, dtype), self._device, trials)](self.matrix, dtype)

    def _choose(self, rows: int) -> Way:
        matrix, ways = self.matrix, self.ways(rows)
        count = min(rows, max(1, _MOST_TIMED_OUTPUTS // matrix.out_features))
        # Made on demand, as most layers have a shape that has been timed.
        x = functools.cache(lambda: sample_rows(count, matrix.in_features, matrix.dtype, self._device))
        candidates = {name: functools.partial(lambda way: way(x()), way) for name, way in ways.items()}
        return ways[fastest(("gemm", matrix.kind, matrix.out_features, rows), self._device, candidates)]

    def _dequantizing(self, x: Tensor) -> Tensor:
        bias = self.matrix.bias
        return linear(x, self.dense(x.dtype), None if bias is None else bias.to(x.dtype))

    def _fused(self, x: Tensor, tiling: object, splits: int) -> Tensor:
        x, x_scales = self._to_fp8(x) if self.rounds_inputs else (x, None)
        out: Tensor = self._triton.gemm(x, x_scales, self.matrix, tiling, splits)
        return out

    def _fp8_mm(self, x: Tensor) -> Tensor:
        assert self.matrix.scales is not None
        return fp8_mm(*self._to_fp8(x), self.matrix.codes, self.matrix.scales, self.matrix.bias)

    def _to_fp8(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ways = {"torch": rows_to_fp8} | ({"triton": self._triton.rows_to_fp8} if self._triton else {})
        trials = {name: functools.partial(_round_trip, way, x) for name, way in ways.items()}
        return ways[fastest(("to_fp8", x.shape[1]), self._device, trials)](x)

    def _int4_mm(self, x: Tensor) -> Tensor:
        out = int4_mm(x.bfloat16(), self.matrix.codes, *self._int4_groups).to(x.dtype)
        return out if self.matrix.bias is None else out.add_(self.matrix.bias)

    @functools.cached_property
    def _int4_groups(self) -> tuple[int, Tensor]:
        scales, zeros, size = self.matrix.scales, self.matrix.zeros, min(self.matrix.group_size, TILE_COLUMNS)
        assert scales is not None and zeros is not None
        pairs = torch.stack((scales.float(), (8 - zeros.float()) * scales), dim=-1).bfloat16()
        pairs = pairs.repeat_interleave(self.matrix.group_size // size, 0)
        return size, pairs[: self.matrix.in_features // size]


def sample_rows(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Inputs to try a kernel on. They leave the random generators alone."""
    return torch.arange(rows * width, device=device).remainder_(8191).sin().view(rows, width).to(dtype)


def rows_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The codes, and [rows, 1] scales."""
    largest = torch.finfo(FP8).max
    scales = x.abs().amax(1, keepdim=True).float().div_(largest).clamp_(min=torch.finfo().tiny)
    return (x / scales).clamp_(-largest, largest).to(FP8), scales


def _unpacked(matrix: DeviceMatrix, dtype: torch.dtype) -> Tensor:
    return matrix.unpack().dense(dtype)


def _round_trip(to_fp8: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    codes, scales = to_fp8(x)
    return codes.float() * scales


@functools.cache
def _has_fp8_tensor_cores(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    x = sample_rows(32, 64, torch.bfloat16, device)
    codes, scales = rows_to_fp8(x)
    try:
        found = fp8_mm(codes, scales, codes, scales.view(1, -1), x.new_zeros(len(x)))
    # This is how torch says that a card, or its build for it, lacks the kernel.
    except (RuntimeError, ValueError):
        return False
    return bool((found - x @ x.T).norm() < 0.1 * found.norm())
