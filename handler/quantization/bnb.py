"""What the two bitsandbytes modes share."""

from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import torch

from ..errors import ModelError, import_extra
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
    def adjust(self, layer: Any) -> None:
        """Set how a loaded layer multiplies, whatever its checkpoint said."""

    def load_model(self, load: Load, config: Any) -> Any:
        from transformers import BitsAndBytesConfig

        return self._load(load, BitsAndBytesConfig)

    def load_denoiser(self, load: Load) -> Any:
        from diffusers import BitsAndBytesConfig

        return self._load(load, BitsAndBytesConfig)

    def _load(self, load: Load, config_class: Any) -> Any:
        layers = import_extra("bitsandbytes", "bitsandbytes", f"quantization {self.name}").nn
        model = load() if self.stored else load(quantization_config=config_class(**self.options()))
        for name, layer in list(model.named_modules()):
            if not isinstance(layer, layers.Linear4bit | layers.Linear8bitLt):
                continue
            wanted = [layer.out_features, layer.in_features]
            # transformers checks no tensor of a layer that it quantizes.
            if (found := self.shape(layer)) is None:
                raise ModelError(f"the checkpoint lacks the {self.name} scales of {name}")
            if found != wanted:
                raise ModelError(
                    f"{name}.weight is stored with the shape {found}, but config.json calls for {wanted}"
                )
            self.adjust(layer)
            layer.dense_weight = partial(self._dense_weight, layer)
        return model

    def _dense_weight(self, layer: Any) -> torch.Tensor:
        from transformers.integrations.bitsandbytes import dequantize_bnb_weight

        weight: torch.Tensor = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
        return weight.to(self.dtype)
