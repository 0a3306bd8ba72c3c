"""The JSON files that describe a model."""

import json
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..storage import Source

Config = dict[str, Any]

CONFIG = "config.json"
PIPELINE_CONFIG = "model_index.json"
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


def model_config(source: Source) -> Config:
    """A pipeline's model_index.json, or else the model's config.json."""
    return source_config(source, PIPELINE_CONFIG) or source_config(source, CONFIG)
