"""`4bit`: bitsandbytes' NF4 on load, or either of its 4-bit types from a checkpoint."""

from functools import partial
from typing import Any

import torch

from ..messages import Json
from .bnb import BitsAndBytesMode


class FourBit(BitsAndBytesMode):
    bits = 4

    def options(self) -> Json:
        return {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": self.dtype}

    def shape(self, layer: Any) -> list[int] | None:
        state = getattr(layer.weight, "quant_state", None)
        return None if state is None else list(state.shape)

    def adjusted(self, layer: Any) -> Any:
        layer.compute_dtype = self.dtype
        # That path rewrites the weights on first use. It fails on some shapes, and a later
        # `state_dict()` corrupts the live layer.
        layer.support_avx512bf16_for_cpu = False
        layer.dense_weight = partial(self._dense_weight, layer)
        return layer

    def _dense_weight(self, layer: Any) -> torch.Tensor:
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight: torch.Tensor = dequantize_bnb_weight(layer.weight)
        return weight.to(self.dtype)
