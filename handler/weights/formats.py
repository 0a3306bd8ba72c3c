"""Refuses weights in a form that the libraries would not read, or would misread in silence."""

import posixpath
import re

from ..errors import ModelError
from ..storage import Source, remedies, selection
from ..storage.progress import abridge
from .configs import ADAPTER_CONFIG, CONFIG, Config, source_config, stored_quantization
from .header import Tensor
from .sets import read_headers, tensors_of, weight_sets

# torch.compile puts this into the name of each tensor of the module that it wraps.
COMPILED_PREFIX = "_orig_mod."
_QUANTIZED = re.compile(r"\.(weight_scale(_inv|_2)?|scale_weight|qweight|weight_packed|SCB|weight\.absmax)$")
# Where some quantizers describe their work. transformers reads neither.
_SIDE_FILES = ("quantize_config.json", "quant_config.json")


def require_adapter(source: Source) -> None:
    """Refuse a place that is not itself a PEFT adapter."""
    if refusal := remedies.other_format(source):
        raise ModelError(refusal)
    if ADAPTER_CONFIG not in source.files:
        remedy = remedies.folders_inside(source) or ""
        raise ModelError(f"{source.uri} is not a PEFT adapter: it has no {ADAPTER_CONFIG}. {remedy}".strip())


def require_whole_model(source: Source, config: Config) -> None:
    """Refuse a place from which transformers would read no weights."""
    if "transformers_weights" in config:
        return
    names = [each.name for each in weight_sets(source) if each.is_whole_model]
    if not names:
        raise ModelError(
            f"{source.uri} holds no model weights. {remedies.folders_inside(source) or ''}".strip()
        )
    if not any(map(selection.is_standard, names)):
        raise ModelError(
            f"{source.uri} has its weights in {abridge(names)}, and transformers reads only the names that "
            "save_pretrained gives, such as model.safetensors. Rename the file, or save the model again."
        )


def stored_tensor_names(source: Source, folder: str = "") -> list[str]:
    return [tensor.name for tensor in stored_tensors(source, folder)]


def stored_tensors(source: Source, folder: str = "") -> list[Tensor]:
    """Those of the model in `folder`. There are none for pickled weights, which have no header."""
    return [
        tensor
        for each in weight_sets(source)
        if each.folder == folder and not each.pickled and "adapter_model" not in each.name
        for tensor in tensors_of(read_headers(source, each))
    ]


def adapter_tensors(source: Source) -> list[Tensor]:
    sets = [each for each in weight_sets(source) if each.name == "adapter_model.safetensors"]
    return [tensor for each in sets for tensor in tensors_of(read_headers(source, each))]


def refuse_undescribed_scales(source: Source, folder: str = "") -> None:
    """Without a `quantization_config`, the libraries cast quantized weights and drop their scales."""
    config = source_config(source, posixpath.join(folder, CONFIG))
    stored = stored_quantization(source, folder)
    if isinstance(config.get("quantization"), dict) and "quant_method" not in (stored or {}):
        if "group_size" in config["quantization"]:
            raise ModelError(
                f"{source.uri} is quantized by MLX. Give the model that it was made from, or undo that "
                "with `mlx_lm.convert --dequantize`."
            )
    elif not stored and (scales := _quantized_tensors(source, folder)):
        beside = [name for name in _SIDE_FILES if name in (*source.files, *source.skipped)]
        raise ModelError(
            f"{source.uri} holds quantized weights ({abridge(scales)}), but its {CONFIG} has no "
            f"quantization_config, so they would be read without their scales. "
            + (f"Marula does not read {beside[0]}. " if beside else "")
            + "Give the plain model, or a checkpoint that transformers loads."
        )


def _quantized_tensors(source: Source, folder: str) -> list[str]:
    """The scales, or else the weights that mean nothing without any."""
    tensors = stored_tensors(source, folder)
    # A denoiser or its text encoder is often just cast to FP8. A language model's FP8 is always scaled.
    codes = ("I8", "U8") if folder else ("I8", "U8", "F8")
    return sorted(each.name for each in tensors if _QUANTIZED.search(each.name)) or sorted(
        each.name for each in tensors if each.name.endswith(".weight") and each.dtype.startswith(codes)
    )
