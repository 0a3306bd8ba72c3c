"""What the two bitsandbytes modes share."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

from ..errors import ModelError, import_extra
from ..kernels.linear import replace_module
from ..messages import Json
from .base import Load, QuantizationMode


class BitsAndBytesMode(QuantizationMode, ABC):
    reads_checkpoints = True

    @abstractmethod
    def options(self) -> Json:
        """The BitsAndBytesConfig that quantizes plain weights."""

    @abstractmethod
    def shape(self, layer: Any) -> list[int] | None:
        """The shape of the weight that a layer was given, or None if it came without scales."""

    @abstractmethod
    def adjusted(self, layer: Any) -> nn.Module:
        """The layer that multiplies by a loaded layer's weights, whatever its checkpoint said."""

    def load_model(self, load: Load, config: Any) -> Any:
        from transformers import BitsAndBytesConfig

        return self._load(load, BitsAndBytesConfig)

    def load_denoiser(self, load: Load) -> Any:
        from diffusers import BitsAndBytesConfig

        return self._load(load, BitsAndBytesConfig)

    def library(self) -> Any:
        return import_extra("bitsandbytes", "bitsandbytes", f"quantization {self.name}")

    def _load_unadjusted(self, load: Load, config_class: Any) -> Any:
        return load() if self.stored else load(quantization_config=config_class(**self.options()))

    def _load(self, load: Load, config_class: Any) -> Any:
        layers = self.library().nn
        model = self._load_unadjusted(load, config_class)
        kinds = (layers.Linear4bit, layers.Linear8bitLt)
        for name in [name for name, layer in model.named_modules() if isinstance(layer, kinds)]:
            layer = model.get_submodule(name)
            wanted = [layer.out_features, layer.in_features]
            # transformers checks no tensor of a layer that it quantizes.
            if (found := self.shape(layer)) is None:
                raise ModelError(f"the checkpoint lacks the {self.name} scales of {name}")
            if found != wanted:
                raise ModelError(
                    f"{name}.weight is stored with the shape {found}, but config.json calls for {wanted}"
                )
            replace_module(model, name, self.adjusted(layer))
        return model
