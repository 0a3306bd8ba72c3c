"""Attention of one query a row over keys and values that lie anywhere in a pool.

Each row lists its slots one by one, so beams share their past and their source, and nothing is ever moved.
"""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..kernels.cpu.scalars import claim, exp
from ..kernels.cpu.target import kernel, routine, thread_count

_NO_BIAS = np.zeros((0, 1), np.float32)


class SlotLists:
    """The slots that each row attends to, oldest first."""

    def __init__(self, rows: list[np.ndarray], device: torch.device) -> None:
        self.slots, self.device = np.concatenate(rows), device
        self.bounds = np.cumsum([0, *map(len, rows)])

    def attend(self, query: Tensor, pool: Tensor, scale: float, bias: Tensor | None) -> Tensor:
        """`query` is [rows, heads, size], and `pool` is [slots, 2, heads, size].

        `bias[head, d]` is added to the score of the key d places back. Its last column holds for all beyond.
        """
        if self.device.type != "cpu":
            return self.attend_padded(query, pool, scale, bias)
        queries = query.float().contiguous().numpy()
        out = np.empty_like(queries)
        by_distance = _NO_BIAS if bias is None else bias.numpy()
        _attend(
            queries,
            pool.numpy(),
            self.slots,
            self.bounds,
            np.float32(scale),
            by_distance,
            out,
            thread_count(),
        )
        return torch.from_numpy(out).to(query.dtype)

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
        slots, distances, mask = (torch.from_numpy(each).to(self.device) for each in (slots, distances, mask))
        return slots, distances, mask


@routine
def _attend_row(query: Any, pool: Any, slots: Any, scale: Any, bias: Any, out: Any) -> None:
    heads, size = query.shape
    count = len(slots)
    scores = np.empty((heads, count), np.float32)
    for place in range(count):
        keys = pool[slots[place], 0]
        for head in range(heads):
            product = np.float32(0)
            for k in range(size):
                product += query[head, k] * keys[head, k]
            scores[head, place] = product * scale
    for head in range(heads):
        if len(bias):
            for place in range(count):
                scores[head, place] += bias[head, min(count - 1 - place, bias.shape[1] - 1)]
        highest, total = scores[head].max(), np.float32(0)
        for place in range(count):
            scores[head, place] = exp(scores[head, place] - highest)
            total += scores[head, place]
        for place in range(count):
            # A denormal weight would make the sums below crawl.
            scores[head, place] = 0 if scores[head, place] < 1e-20 else scores[head, place] / total
        for k in range(size):
            out[head, k] = 0
    for place in range(count):
        values = pool[slots[place], 1]
        for head in range(heads):
            weight = scores[head, place]
            for k in range(size):
                out[head, k] += weight * values[head, k]


@kernel
def _attend(
    queries: Any, pool: Any, slots: Any, bounds: Any, scale: Any, bias: Any, out: Any, threads: int
) -> None:
    counter = np.zeros(1, np.int64)
    for _ in prange(threads):
        row = claim(counter)
        while row < len(queries):
            _attend_row(queries[row], pool, slots[bounds[row] : bounds[row + 1]], scale, bias, out[row])
            row = claim(counter)
