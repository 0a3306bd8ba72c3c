"""A loaded adapter: for each module that it touches, how that module's output changes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

_uids = itertools.count(1)


@dataclass(frozen=True)
class LowRank:
    """The weight changes by `b @ a`. `a` is [rank, in]; `b` is [out, rank] and holds the scaling."""

    a: Tensor
    b: Tensor


@dataclass
class Edit:
    """A module's output becomes `scale * (replacement(x) + low_rank(x)) + shift`. Each part is optional."""

    replacement: Callable[..., Tensor] | None = None
    low_rank: LowRank | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None

    def apply(self, output: Tensor, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Return the edited output. That is `output` itself, changed in place, unless it is replaced."""
        x = x.to(output.device)
        if self.replacement is not None:
            output = self.replacement(x, *args, **kwargs).to(output.dtype)
        if self.low_rank:
            a, b = self.low_rank.a, self.low_rank.b
            inner = functional.linear(x.to(a.dtype), a) if x.is_floating_point() else a.T[x]
            output.add_(functional.linear(inner, b))
        if self.scale is not None:
            output.mul_(self.scale)
        if self.shift is not None:
            output.add_(self.shift)
        return output


@dataclass(eq=False)
class Adapter:
    name: str
    folder: Path
    edits: dict[nn.Module, Edit] = field(default_factory=dict, repr=False)
    # False if it edits a position table: in a padded batch all rows share that, so it must run alone.
    mixes_when_padded: bool = True
    # The names of the model's tensors of which it has its own version.
    supplies: frozenset[str] = frozenset()
    # How many token ids it reads and how many logits it writes, where that differs from the base.
    input_size: int | None = None
    output_size: int | None = None
    # New for each load, so that nothing cached for an adapter outlives it.
    uid: int = field(default_factory=_uids.__next__)


def linear(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight, bias)
