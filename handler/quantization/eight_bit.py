"""`8bit`: bitsandbytes' LLM.int8 weights, on load or from a checkpoint."""

from typing import Any

from torch import nn
from transformers import BitsAndBytesConfig

from ..kernels.formats import Weights
from ..kernels.linear import repacked_linear
from ..messages import Json
from .base import Load
from .bnb import BitsAndBytesMode


class EightBit(BitsAndBytesMode):
    bits = 8

    def options(self) -> Json:
        return {"load_in_8bit": True}

    def shape(self, layer: Any) -> list[int] | None:
        return None if getattr(layer.weight, "SCB", None) is None else list(layer.weight.shape)

    def adjusted(self, layer: Any) -> nn.Module:
        # bitsandbytes rounds all inputs but the outliers, which it picks over the whole batch, so one request
        # would change another's answer. Here every input keeps its precision, as an outlier does.
        weights = Weights("int8", layer.weight.data, layer.weight.SCB[:, None] / 127, bias=layer.bias)
        return repacked_linear(weights, self.dtype)

    def load_stock(self, load: Load, config: Any) -> Any:
        self.library()
        return self._load_unadjusted(load, BitsAndBytesConfig)
