"""Attention over texts that lie end to end in one row, each of which sees only itself."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ATTENTION = "marula_unpadded"
# Marula's CPU kernel reads all of a head's keys for each few rows, so they must fit the cache.
_SHORT_TEXT = 1024


@dataclass
class UnpaddedBatch:
    # Of each text, in the row's order.
    lengths: list[int]
    causal: bool
    device: torch.device
    # One call for each text wastes no arithmetic. One for all suits a GPU, where each call costs more.
    text_by_text: bool
    # Where each text's pooled token is in the row.
    pooled: Tensor
    # From the start of the last layer, only the pooled tokens' results count.
    pooled_only: bool = False
    # From the end of that layer's attention, nothing reads the other tokens.
    others_done: bool = False

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [1, heads, tokens, size] to [1, tokens, heads, size]."""
        if not self.pooled_only:
            return self.attend_kept(query, key, value, scale)
        self.others_done = True
        output = self.attend_kept(query[:, :, self.pooled], key, value, scale)
        whole = output.new_zeros(1, query.shape[2], *output.shape[2:])
        whole[:, self.pooled] = output
        return whole

    def attend_kept(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """With `pooled_only`, the query and the result hold the pooled tokens alone."""
        pooled = self.pooled_only
        causal = self.causal and not pooled
        if self.text_by_text and key.shape == value.shape and max(self.lengths) <= _SHORT_TEXT:
            from ...kernels.cpu.unpadded_attention import unpadded_attention

            scale = query.shape[3] ** -0.5 if scale is None else scale
            output = unpadded_attention(query[0], key[0], value[0], self.lengths, scale, causal)
            return output.to(query.dtype)[None]
        options: dict[str, Any] = {
            "scale": scale,
            "enable_gqa": query.shape[1] != key.shape[1],
            "is_causal": causal,
        }
        attend: Callable[..., Tensor] = partial(scaled_dot_product_attention, **options)
        if self.text_by_text:
            queries = query.split(1 if pooled else self.lengths, 2)
            outputs = map(attend, queries, key.split(self.lengths, 2), value.split(self.lengths, 2))
            return torch.cat([output.transpose(1, 2) for output in outputs], 1)

        places, real, real_places = (each.to(query.device) for each in self._grid)
        key, value = key[0, :, places].transpose(0, 1), value[0, :, places].transpose(0, 1)
        query = (query[0, :, :, None] if pooled else query[0, :, places]).transpose(0, 1)
        # Padding follows a text, so the causal mask hides it already.
        rows = (
            attend(query, key, value, None if causal else real[:, None, None]).transpose(1, 2).flatten(0, 1)
        )
        return (rows if pooled else rows[real_places])[None]

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a padded [texts, longest] grid: each cell's token in the row, and which cells hold one."""
        lengths, columns = torch.tensor(self.lengths)[:, None], torch.arange(max(self.lengths))
        real = columns < lengths
        places = lengths.cumsum(0) - lengths + columns * real
        return places.to(self.device), real.to(self.device), real.flatten().nonzero()[:, 0].to(self.device)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    marula_attend: Callable[..., Tensor],
    **options: Any,
) -> tuple[Tensor, None]:
    return marula_attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(ATTENTION, _attention)
