"""`int8`: Marula's own 8-bit linear layers, made from plain weights on load."""

from typing import Any

from ..kernels.linear import pack_linears
from .base import Load, QuantizationMode
from .on_load import load_quantizing


class Int8(QuantizationMode):
    bits = 8
    quantizes_experts = True

    def load_model(self, load: Load, config: Any) -> Any:
        model = load_quantizing(load, config, "int8")
        # The head, which is much of a small model.
        pack_linears(model, weight_format="int8")
        return model

    def load_denoiser(self, load: Load) -> Any:
        model = load()
        pack_linears(model, weight_format="int8", device=self.device)
        return model
