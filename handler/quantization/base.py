"""What a quantization mode must provide, and which one a model gets.

Other packages subclass `QuantizationMode` and register it under `marula.quantization`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from ..errors import ModelError, UsageError
from ..messages import Json
from ..registry import QUANTIZATION_MODES
from ..weights.configs import (
    MODELOPT_CONFIG,
    needs_checkpoint,
    quantization_to_use,
    read_config,
    with_modelopt,
)

# A `from_pretrained` that knows its folder, device and precision. It takes further options.
Load = Callable[..., Any]


@dataclass(frozen=True)
class QuantizationMode:
    """A way to load a model. This class itself loads it as transformers would."""

    name: str | None
    dtype: torch.dtype
    # The checkpoint's own `quantization_config`. It is None where the weights are to be quantized on load.
    stored: Json | None = None
    # Where a denoiser will run. It is read on the CPU, and moved there later.
    device: torch.device | None = None

    quantizes_on_load: ClassVar[bool] = True
    reads_checkpoints: ClassVar[bool] = False
    # Whether quantizing on load also shrinks a mixture's experts.
    quantizes_experts: ClassVar[bool] = False

    @property
    def bits(self) -> float:
        """What a weight of a linear layer takes while the model loads. Memory is checked with it."""
        if self.stored is None:
            return torch.finfo(self.dtype).bits
        # Too high a guess would refuse a model that fits.
        bits = self.stored.get("bits")
        return bits if isinstance(bits, int | float) else 2

    def load_model(self, load: Load, config: Any) -> Any:
        """Load a transformers model. `load` builds it from `config`, which may be changed first."""
        return load()

    def load_stock(self, load: Load, config: Any) -> Any:
        """The same on the quantizing library's own layers, which can be saved, or compared with."""
        return self.load_model(load, config)

    def load_denoiser(self, load: Load) -> Any:
        """Load the UNet or transformer of a diffusers pipeline."""
        if self.name is not None and self.stored is None:
            raise UsageError(f"quantization {self.name} does not apply to diffusion models")
        return load()


def stored_config(config: Any) -> Json | None:
    """The `quantization_config` of a transformers config."""
    for each in (config, config.get_text_config(decoder=True)):
        if stored := getattr(each, "quantization_config", None):
            return dict(stored)
    return None


def add_side_file(config: Any, folder: Path) -> None:
    """Give a transformers config the quantization that only another file in its folder describes."""
    stored = stored_config(config)
    if (described := with_modelopt(stored, read_config(folder / MODELOPT_CONFIG))) is not stored:
        config.quantization_config = described


def choose_mode(wanted: str | None, stored: Json | None, dtype: torch.dtype) -> QuantizationMode:
    """The mode that the settings or the checkpoint call for. The two must not contradict each other."""
    name = quantization_to_use(wanted, stored)
    if name is None or (stored and name not in QUANTIZATION_MODES.names()):
        return QuantizationMode(name, dtype, stored or None)
    mode: type[QuantizationMode] = QUANTIZATION_MODES.load(name)
    if stored and not mode.reads_checkpoints:
        raise ModelError(f"the checkpoint says that it is {name}, but that mode only quantizes plain weights")
    if not stored and not mode.quantizes_on_load:
        raise needs_checkpoint(name)
    return mode(name, dtype, stored or None)
