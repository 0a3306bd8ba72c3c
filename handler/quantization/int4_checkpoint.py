"""What AWQ, GPTQ and formats like them share: packed codes, with `scales` and `qzeros` for each group."""

from abc import abstractmethod
from typing import Any

import torch
from torch import Tensor

from .checkpoint import CheckpointMode
from .holders import required
from .int4 import Int4Weights

CODES_PER_WORD = 8
Shapes = dict[str, tuple[int, ...]]


class Int4Mode(CheckpointMode):
    """A format of grouped 4-bit weights."""

    @abstractmethod
    def shapes(self, inputs: int, outputs: int) -> Shapes:
        """The int32 tensors of a layer, other than its zero points."""

    @abstractmethod
    def unpack(self, layer: Any) -> Int4Weights:
        """Read a holder's tensors, raising ValueError if they do not agree."""

    def holds(self, stored: dict[str, Tensor], inputs: int, outputs: int) -> dict[str, Tensor]:
        # The scales say how many groups there are, because a checkpoint may vary that by layer.
        scales = required(stored, "scales")["scales"]
        groups = len(stored.get("scales", stored.get("qzeros", scales)))
        shapes = self.shapes(inputs, outputs) | {"qzeros": (groups, -(-outputs // CODES_PER_WORD))}
        words = {name: torch.empty(shape, dtype=torch.int32) for name, shape in shapes.items()}
        return words | {"scales": scales.new_empty(groups, outputs)}
