"""The JSON files that describe a model."""

import json
import posixpath
from pathlib import Path
from typing import Any

from ..errors import ModelError, UsageError
from ..storage import Source
from ..storage.selection import PIPELINE_CONFIG as PIPELINE_CONFIG

Config = dict[str, Any]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
PREPROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
# The index of a mixture of experts with a hundred thousand tensors takes about a tenth of this.
MAX_CONFIG_BYTES = 100_000_000
_CHECKPOINT_MODES = ("awq", "gptq", "compressed-tensors", "modelopt", "mxfp4")
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def check_config_size(name: object, size: int) -> None:
    if size > MAX_CONFIG_BYTES:
        raise ModelError(f"{name} has {size} bytes, and the limit is {MAX_CONFIG_BYTES}")


def parse_config(raw: bytes, name: object) -> Config:
    try:
        config = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ModelError(f"{name} must hold a JSON object")
    return config


def read_config(path: Path) -> Config:
    """The object in a JSON file, or an empty one if there is no such file."""
    if not path.is_file():
        return {}
    check_config_size(path, path.stat().st_size)
    return parse_config(path.read_bytes(), path)


def source_config(source: Source, name: str) -> Config:
    """As `read_config`, for a file that may be remote."""
    if name not in source.files:
        return {}
    place = f"{source.uri.rstrip('/')}/{name}"
    check_config_size(place, source.files[name])
    return parse_config(source.read(name), place)


def quantization_name(stored: Config) -> str | None:
    """The mode that reads a checkpoint with this `quantization_config`, or None if it names no method."""
    on_load = next((mode for mode in ("4bit", "8bit") if stored.get(f"load_in_{mode}")), None)
    return on_load or str(stored.get("quant_method") or "").lower() or None


def stored_quantization(source: Source, folder: str = "") -> Config | None:
    """The `quantization_config` of the model in `folder`. A multimodal one may have it in its text part."""
    config, stored = source_config(source, posixpath.join(folder, CONFIG)), None
    for each in (config.get("text_config"), config):
        if isinstance(each, dict) and isinstance(own := each.get("quantization_config"), dict) and own:
            stored = own
    return with_modelopt(stored, source_config(source, posixpath.join(folder, MODELOPT_CONFIG)))


def with_modelopt(stored: Config | None, side_file: Config) -> Config | None:
    """Earlier releases of ModelOpt name their method only in a file of their own."""
    described = side_file.get("quantization")
    if "quant_method" in (stored or {}) or not isinstance(described, dict) or not described.get("quant_algo"):
        return stored
    return described | {"quant_method": "modelopt"}


def quantization_to_use(wanted: str | None, stored: Config | None) -> str | None:
    """The mode that the settings or the checkpoint call for. The two must not contradict each other."""
    name = quantization_name(stored) if stored else wanted
    if stored and not name:
        raise ModelError("the quantization_config in config.json has no quant_method")
    if wanted not in (None, name):
        raise UsageError(f"quantization {wanted} contradicts the checkpoint, which is {name}; leave it unset")
    if not stored and name in _CHECKPOINT_MODES:
        raise needs_checkpoint(str(name))
    algorithm = str((stored or {}).get("quant_algo")).upper()
    if name == "modelopt" and algorithm not in _MODELOPT_ALGORITHMS:
        raise unreadable_modelopt(f"the algorithm {algorithm}")
    return name


def unreadable_modelopt(reason: str) -> ModelError:
    return ModelError(
        f"this ModelOpt checkpoint has {reason}, which neither Marula nor transformers reads. "
        f"Export it with {' or '.join(_MODELOPT_ALGORITHMS)}, or give the plain model."
    )


def needs_checkpoint(mode: str) -> UsageError:
    return UsageError(
        f"quantization {mode} needs a checkpoint in that format, and this one is not quantized. "
        "Use fp8, int8, 8bit or 4bit, or make a checkpoint with: marula export --quantization awq"
    )


def model_config(source: Source) -> Config:
    """A pipeline's model_index.json, or else the model's config.json."""
    return source_config(source, PIPELINE_CONFIG) or source_config(source, CONFIG)
