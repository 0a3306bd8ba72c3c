"""Attention of one query a row over keys and values that lie anywhere in a pool.

Each row lists its slots one by one, so beams share their past and their source, and nothing is ever moved.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .cpu.scalars import claim, exp, floats, larger
from .cpu.target import kernel, routine, thread_count

_NEGLIGIBLE = np.float32(1e-20)


class SlotLists:
    """The slots that each row attends to, oldest first."""

    def __init__(self, rows: list[np.ndarray], device: torch.device) -> None:
        self.slots, self.device = np.concatenate(rows), device
        self.bounds = np.cumsum([0, *map(len, rows)])

    def attend(self, query: Tensor, pool: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """`query` is [rows, heads, size]. `pool` is [slots, 2, heads, size], and float32 on a CPU.

        `bias[head, d]` is added to the score of the key d places back. Its last column holds for all beyond.
        """
        if self.device.type != "cpu":
            return self.attend_padded(query, pool, scale, bias)
        queries = query.float().contiguous()
        out = torch.empty_like(queries)
        addresses = tuple(0 if each is None else each.data_ptr() for each in (queries, pool, out, bias))
        sizes = (*queries.shape[1:], 0 if bias is None else bias.shape[1])
        _attend(addresses, sizes, self.slots, self.bounds, float(scale), thread_count())
        return out.to(query.dtype)

    def attend_padded(self, query: Tensor, pool: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        slots, distances, mask = self._padded
        keys, values = pool[slots].permute(2, 0, 3, 1, 4)
        if bias is not None:
            mask = mask + bias[:, distances.clamp(0, bias.shape[1] - 1)].transpose(0, 1)[:, :, None]
        queries, mask = query[:, :, None].to(pool.dtype), mask.to(pool.dtype).contiguous()
        return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)[:, :, 0].to(query.dtype)

    @cached_property
    def _padded(self) -> tuple[Tensor, Tensor, Tensor]:
        lengths = np.diff(self.bounds)[:, None]
        distances = lengths - 1 - np.arange(lengths.max())
        # Padding repeats the row's last slot: an unused one may hold NaN, which no mask would hide.
        slots = self.slots[self.bounds[1:, None] - 1 - distances.clip(0)]
        mask = np.where(distances < 0, -np.inf, 0).astype(np.float32)[:, None, None]
        on_device = partial(torch.as_tensor, device=self.device)
        return on_device(slots), on_device(distances), on_device(mask)


@routine
def _dot(left: Any, right: Any, size: int) -> Any:
    total = np.float32(0)
    for index in range(size):
        total += left[index] * right[index]
    return total


@routine
def _add_scaled(target: Any, source: Any, factor: Any, size: int) -> None:
    for index in range(size):
        target[index] += factor * source[index]


@routine
def _softmax(scores: Any, count: int) -> None:
    peak, total = scores[0], np.float32(0)
    for index in range(count):
        peak = larger(peak, scores[index])
    for index in range(count):
        scores[index] = exp(scores[index] - peak)
        total += scores[index]
    for index in range(count):
        # A denormal weight would make the weighted sum crawl.
        scores[index] = np.float32(0) if scores[index] < _NEGLIGIBLE else scores[index] / total


@routine
def _attend_row(addresses: Any, sizes: Any, row: int, slots: Any, scale: Any) -> None:
    (queries, pool, outs, bias), (heads, size, distances), count = addresses, sizes, len(slots)
    row_bytes = 4 * heads * size
    query, out = queries + row * row_bytes, outs + row * row_bytes
    scores = np.empty(heads * count, np.float32)
    for place in range(count):
        keys = pool + 2 * row_bytes * slots[place]
        for head in range(heads):
            score = scale * _dot(floats(query + 4 * size * head), floats(keys + 4 * size * head), size)
            if bias:
                score += floats(bias)[head * distances + min(count - 1 - place, distances - 1)]
            scores[head * count + place] = score
    for head in range(heads):
        _softmax(floats(np.int64(scores.ctypes.data) + 4 * head * count), count)
    for index in range(heads * size):
        floats(out)[index] = 0
    for place in range(count):
        values = pool + 2 * row_bytes * slots[place] + row_bytes
        for head in range(heads):
            weight = scores[head * count + place]
            _add_scaled(floats(out + 4 * size * head), floats(values + 4 * size * head), weight, size)


@kernel
def _attend(addresses: Any, sizes: Any, slots: Any, bounds: Any, scale: float, threads: int) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        row = claim(counter)
        while row < len(bounds) - 1:
            _attend_row(addresses, sizes, row, slots[bounds[row] : bounds[row + 1]], np.float32(scale))
            row = claim(counter)
