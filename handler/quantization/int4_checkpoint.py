"""Loading AWQ and GPTQ checkpoints through transformers, without ever making their weights dense.

Each quantized layer first gets a holder with the checkpoint's own tensors, which transformers fills and
places like any others. The holders are then turned into layers, one at a time.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..errors import ModelError
from ..kernels.memory import release_mapped_pages
from ..messages import Json
from .base import Load, QuantizationMode
from .int4 import Int4Weights, int4_linear

log = logging.getLogger(__name__)

_METHOD = "marula-int4"
CODES_PER_WORD = 8
Shapes = dict[str, tuple[int, ...]]
Build = Callable[[Int4Weights, torch.dtype], nn.Module]


@dataclass(frozen=True)
class Int4Mode(QuantizationMode, ABC):
    """A format of grouped 4-bit weights."""

    stored: Json

    quantizes_on_load = False
    reads_checkpoints = True

    @abstractmethod
    def variant(self) -> str | None:
        """What sets this checkpoint apart from those that `unpack` reads, if anything does."""

    @abstractmethod
    def shapes(self, inputs: int, outputs: int) -> Shapes:
        """The int32 tensors of a layer, other than its zero points."""

    @abstractmethod
    def unpack(self, layer: Any) -> Int4Weights:
        """Read a holder's tensors, raising ValueError if they do not agree."""

    def load_model(self, load: Load, config: Any, build: Build = int4_linear) -> Any:
        if variant := self.variant():
            log.info("This %s checkpoint has %s, so it is left to transformers", self.name, variant)
            return load()
        for each in (config, config.get_text_config(decoder=True)):
            each.quantization_config = None
        model = load(quantization_config=_HolderConfig(self))
        for name in [name for name, module in model.named_modules() if isinstance(module, _Holder)]:
            holder = model.get_submodule(name)
            try:
                layer = build(self.unpack(holder), self.dtype)
            except ValueError as error:
                raise ModelError(f"{name} cannot be read as {self.name}: {error}") from None
            if hook := getattr(holder, "_hf_hook", None):
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(layer, hook)
            model.set_submodule(name, layer)
            release_mapped_pages(holder.qweight)
        del model.hf_quantizer
        model.config.quantization_config = self.stored
        return model


class _Holder(nn.Module):
    def __init__(self, mode: Int4Mode, layer: Any, scales: torch.Tensor) -> None:
        super().__init__()
        inputs, outputs = layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.shape[::-1]
        self.in_features = inputs
        # The scales say how many groups there are, because a checkpoint may vary that by layer.
        groups = len(scales)
        shapes = mode.shapes(inputs, outputs) | {"qzeros": (groups, -(-outputs // CODES_PER_WORD))}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.empty(shape, dtype=torch.int32))
        self.register_buffer("scales", torch.empty(groups, outputs, dtype=scales.dtype))
        self.register_buffer("bias", None if layer.bias is None else torch.empty_like(layer.bias))
        # Some models initialize a child's weight from its parent.
        self.weight = torch.empty(0, device="cpu")


class ScaledActivation(nn.Module):
    """Where no linear layer comes before the one that AWQ scaled, the activation undoes that scale."""

    def __init__(self, activation: nn.Module, scales: torch.Tensor) -> None:
        super().__init__()
        self.act = activation
        self.scales = nn.Parameter(scales)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.act(inputs) / self.scales
        return outputs


@register_quantization_config(_METHOD)
class _HolderConfig(QuantizationConfigMixin):
    def __init__(self, mode: Int4Mode) -> None:
        self.quant_method = _METHOD
        self.mode = mode

    def to_dict(self) -> Json:
        return self.mode.stored


@register_quantizer(_METHOD)
class _HolderQuantizer(HfQuantizer):
    is_trainable = False

    def __init__(self, quantization_config: _HolderConfig, **options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        mode, modules = self.quantization_config.mode, dict(model.named_modules())
        renamings = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightRenaming)]
        stored = {
            name: tensor
            for file in checkpoint_files
            for name, tensor in load_state_dict(file, map_location="meta").items()
        }
        owners = {name.rpartition(".")[0] for name in stored if name.endswith((".qweight", ".scales"))}
        if lacking := sorted({f"{owner}.scales" for owner in owners} - stored.keys()):
            raise ModelError(f"the checkpoint lacks these tensors: {', '.join(lacking[:8])}")
        known = {f"{name}.scales": module for name, module in modules.items()}
        for owner in sorted(owners):
            key, _pattern = rename_source_key(
                f"{owner}.scales", renamings, [], model.base_model_prefix, known
            )
            name, module, scales = key.removesuffix(".scales"), known.get(key), stored[f"{owner}.scales"]
            if isinstance(module, nn.Linear | Conv1D):
                model.set_submodule(name, _Holder(mode, module, scales))
            elif module is not None and f"{owner}.qweight" not in stored:
                model.set_submodule(name, ScaledActivation(module, torch.empty(scales.shape)))
            elif ".experts." in owner:
                raise ModelError(f"{mode.name} experts, such as {owner}, are not supported")
