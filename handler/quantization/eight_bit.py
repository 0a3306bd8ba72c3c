"""`8bit`: bitsandbytes' LLM.int8, on load or from a checkpoint."""

from typing import Any

from ..messages import Json
from .bnb import BitsAndBytesMode


class EightBit(BitsAndBytesMode):
    bits = 8

    def options(self) -> Json:
        return {"load_in_8bit": True, "llm_int8_threshold": 0.0}

    def shape(self, layer: Any) -> list[int] | None:
        return None if getattr(layer.weight, "SCB", None) is None else list(layer.weight.shape)

    def adjust(self, layer: Any) -> None:
        # Outlier columns are picked over the whole batch, so one request would change another's answer.
        layer.state.threshold = 0.0
