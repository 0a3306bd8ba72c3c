"""The JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..storage import Source
from ..storage.selection import PIPELINE_CONFIG as PIPELINE_CONFIG

Config = dict[str, Any]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
# The index of a mixture of experts with a hundred thousand tensors takes about a tenth of this.
MAX_CONFIG_BYTES = 100_000_000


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


def model_config(source: Source) -> Config:
    """A pipeline's model_index.json, or else the model's config.json."""
    return source_config(source, PIPELINE_CONFIG) or source_config(source, CONFIG)
