"""`gptq`: 4-bit checkpoints from gptqmodel, AutoGPTQ and Optimum."""

from typing import Any

from ..kernels.formats import split_nibbles
from .int4 import Int4Weights, act_order
from .int4_checkpoint import CODES_PER_WORD, Int4Mode, Shapes

# The first format stores each zero point less one. gptqmodel subtracts from whole words, so a zero point
# of 0 borrows from its neighbour, and only adding to whole words undoes that.
_ZERO_POINT_SHIFTS = {"gptq": 0x11111111, "gptq_v2": 0}


class Gptq(Int4Mode):
    @property
    def _format(self) -> str:
        if self.stored.get("is_marlin_format"):
            return "marlin"
        return str(self.stored.get("checkpoint_format") or self.stored.get("format") or "gptq").lower()

    def variant(self) -> str | None:
        overrides = (self.stored.get("dynamic") or {}).values()
        for rule in (self.stored, *overrides):
            if isinstance(rule, dict) and rule.get("bits", 4) != 4:
                return f"{rule['bits']} bits"
        if self.stored.get("pack_dtype", "int32") != "int32":
            return f"{self.stored['pack_dtype']} words"
        return None if self._format in _ZERO_POINT_SHIFTS else f"the {self._format} layout"

    def shapes(self, inputs: int, outputs: int) -> Shapes:
        return {"qweight": (inputs // CODES_PER_WORD, outputs), "g_idx": (inputs,)}

    def unpack(self, layer: Any) -> Int4Weights:
        order, group_size = act_order(layer.g_idx, len(layer.scales))
        codes = split_nibbles(layer.qweight.T)
        zeros = split_nibbles(layer.qzeros + _ZERO_POINT_SHIFTS[self._format]).T[: len(codes)]
        if order is None:
            return Int4Weights(codes, layer.scales.T, zeros, group_size, bias=layer.bias)
        return Int4Weights(codes[:, order], layer.scales.T, zeros, group_size, order, layer.bias)
