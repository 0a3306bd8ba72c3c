"""`awq`: checkpoints in AWQ's GEMM layout, which autoawq writes by default."""

from typing import Any

import torch

from ..kernels.formats import split_nibbles
from .int4 import Int4Weights
from .int4_checkpoint import CODES_PER_WORD, Int4Mode, Shapes


class Awq(Int4Mode):
    def variant(self) -> str | None:
        layout = str(self.stored.get("version") or self.stored.get("format") or "gemm").lower()
        if self.stored.get("bits", 4) != 4:
            return f"{self.stored['bits']} bits"
        if str(self.stored.get("backend")).lower() == "llm-awq":
            return "the llm-awq layout"
        return None if layout == "gemm" else f"the {layout} layout"

    def shapes(self, inputs: int, outputs: int) -> Shapes:
        return {"qweight": (inputs, outputs // CODES_PER_WORD)}

    def unpack(self, layer: Any) -> Int4Weights:
        group_size, rest = divmod(layer.in_features, len(layer.scales))
        if rest:
            raise ValueError(f"{layer.in_features} inputs do not make {len(layer.scales)} equal groups")
        return Int4Weights(
            _rows(layer.qweight), layer.scales.T, _rows(layer.qzeros), group_size, bias=layer.bias
        )


def _rows(packed: torch.Tensor) -> torch.Tensor:
    """A word holds eight outputs: the even ones in its low half, and the odd ones in its high half."""
    return split_nibbles(packed).view(len(packed), -1, 2, 4).permute(1, 3, 2, 0).reshape(-1, len(packed))
