"""What a task hands to the single-pass executor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...adapters.bank import Adapter


@dataclass(frozen=True)
class Text:
    ids: list[int]
    type_ids: list[int] | None = None
    adapter: Adapter | None = None
    # Shrinks a per-token output before it leaves the model's device.
    pool: Callable[[Tensor], Tensor] | None = None

    def output(self, rows: Tensor) -> Tensor:
        return (self.pool(rows.float()) if self.pool else rows.float()).cpu()

    def cut(self, length: int | None) -> "Text":
        return replace(self, ids=self.ids[:length], type_ids=self.type_ids and self.type_ids[:length])

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Readout:
    """Which part of the model's output is the answer."""

    # From the model's output to [texts, width], or with `per_token` to [texts, tokens, width].
    read: Callable[[Any], Tensor]
    # Each text then gets [tokens, width], or what its `pool` makes of that.
    per_token: bool = False
