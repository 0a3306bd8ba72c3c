"""The one place where Marula's modes hook into `from_pretrained`, whose quantizer interface is not stable."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ..messages import Json
from .base import Load

_METHOD = "marula"


class Steps:
    """What a mode does while a model loads."""

    # Whether the checkpoint's experts are read one by one, which transformers would otherwise stack.
    keeps_experts_apart = False

    def prepare(self, model: Any, files: list[str]) -> None:
        """Change the model, which has no values yet."""

    def converts(self, name: str) -> bool:
        """Whether this tensor goes through `convert` as soon as it is read. Then it takes a byte a value."""
        return False

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        return tensor


def load_with(steps: Steps, load: Load, config: Any, converting: bool = False) -> Any:
    """Load with these steps in place of any quantizer that `config` asks for."""
    configs = {id(each): each for each in (config, config.get_text_config(decoder=True))}.values()
    before = [(each, vars(each).pop("quantization_config", None)) for each in configs]
    try:
        model = load(quantization_config=_Config(steps, converting))
    finally:
        for each, stored in before:
            vars(each).pop("quantization_config", None)
            if stored is not None:
                each.quantization_config = stored
    # Its layers are ordinary modules, which need none of transformers' care for quantized ones.
    model.hf_quantizer.remove_quantization_config(model)
    return model


def stored_tensors(files: list[str]) -> dict[str, Tensor]:
    """Their shapes and types, without values."""
    return {name: each for file in files for name, each in load_state_dict(file, map_location="meta").items()}


def owner_finder(model: Any) -> Callable[[str], tuple[str, bool]]:
    """For a stored tensor's name: the module that it goes to, and whether transformers would reshape it."""
    changes = get_model_conversion_mapping(model)
    renamings = [each for each in changes if isinstance(each, WeightRenaming)]
    converters = [each for each in changes if isinstance(each, WeightConverter) and not _stacks(each)]
    prefix, tops = f"{model.base_model_prefix}.", dict(model.named_children()).keys()

    def find(name: str) -> tuple[str, bool]:
        key, converter = rename_source_key(name, renamings, converters)
        if key.partition(".")[0] not in tops:
            key = key.removeprefix(prefix) if key.startswith(prefix) else prefix + key
        return key.rpartition(".")[0], converter is not None

    return find


def _stacks(change: Any) -> bool:
    return any(isinstance(each, MergeModulelist) for each in getattr(change, "operations", ()))


@register_quantization_config(_METHOD)
class _Config(QuantizationConfigMixin):
    def __init__(self, steps: Steps, converting: bool) -> None:
        self.quant_method, self.steps, self.converting = _METHOD, steps, converting

    def __deepcopy__(self, memo: Any) -> "_Config":
        """transformers copies configs, and the steps keep what they found."""
        return self

    def to_dict(self) -> Json:
        return {"quant_method": _METHOD}


class _Convert(ConversionOps):
    def __init__(self, steps: Steps) -> None:
        self._steps = steps

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {name: each[0] if isinstance(each, list) else each for name, each in input_dict.items()}
        return {n: self._steps.convert(n, t) if self._steps.converts(n) else t for n, t in tensors.items()}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    is_trainable = False

    def __init__(self, quantization_config: _Config, **options: Any) -> None:
        super().__init__(quantization_config, pre_quantized=not quantization_config.converting)
        self._steps = quantization_config.steps

    def is_serializable(self) -> bool:
        return False

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        self._steps.prepare(model, checkpoint_files)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any, **__: Any) -> list[Any]:
        return [
            each for each in weight_conversions if not (self._steps.keeps_experts_apart and _stacks(each))
        ]

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> Any:
        """Codes stay codes, also in a layer that the model wants in float32."""
        stored = param.get_dtype() if hasattr(param, "get_dtype") else str(param.dtype)
        return None if "8" in stored else super().get_new_dtype(converter, param, dtype)

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._steps.converts(param_name)

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return 1 if self._steps.converts(param_name) else param.element_size()

    def get_quantize_ops(self) -> _Convert:
        return _Convert(self._steps)
