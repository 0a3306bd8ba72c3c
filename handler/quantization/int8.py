"""`int8`: Marula's own 8-bit linear layers, made from plain weights on load."""

from typing import Any

from ..kernels.linear import pack_linears
from .base import Load, QuantizationMode


class Int8(QuantizationMode):
    def load_model(self, load: Load, config: Any) -> Any:
        return self.load_denoiser(load)

    def load_denoiser(self, load: Load) -> Any:
        model = load()
        pack_linears(model, weight_format="int8")
        return model
