"""marula.json: what an archive serves, where that came from, and the hash of each file."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from ..errors import ModelError, first_fault
from ..settings import ADAPTER_NAME, DEFAULT_ADAPTER
from ..storage.source import check_names
from ..weights.configs import parse_config
from .layout import (
    ADAPTERS_FOLDER,
    FORMAT,
    HOOKS_FILE,
    HOOKS_FORMAT,
    MANIFEST,
    MAX_FILES,
    MAX_MANIFEST_BYTES,
    MODEL_FOLDER,
)

_FOLDER = re.compile(rf"{MODEL_FOLDER}|{ADAPTERS_FOLDER}/{ADAPTER_NAME.pattern}")
_PINNED_URI = re.compile(r"gs://.+|\w[\w.-]*(/\w[\w.-]*)?@[0-9a-f]{40}")
# At most 16 parts.
_Path = Annotated[str, Field(max_length=1024, pattern="^[^/]*(/[^/]*){0,15}$")]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, hide_input_in_errors=True)


class Locations(_Part):
    """Where a model and its adapters are, under the names that Settings has for them."""

    model: str | None = None
    adapter: str | None = None
    adapters: dict[str, str] = {}
    pins: dict[str, dict[str, int]] = {}

    @property
    def named_adapters(self) -> dict[str, str]:
        return ({DEFAULT_ADAPTER: self.adapter} if self.adapter else {}) | self.adapters

    @property
    def uris(self) -> list[str]:
        return [*filter(None, [self.model]), *self.named_adapters.values()]


class PackedSettings(Locations):
    task: str | None = None
    precision: str | None = None
    quantization: str | None = None
    max_model_len: int | None = None
    hooks: str | None = None

    @property
    def folders(self) -> list[str]:
        """Those of `uris` that are folders inside the archive."""
        return [uri for uri in self.uris if _FOLDER.fullmatch(uri)]

    @model_validator(mode="after")
    def _stays_inside(self) -> Self:
        for uri in self.uris:
            if not (_FOLDER.fullmatch(uri) or _PINNED_URI.fullmatch(uri)):
                raise ValueError(f"{uri!r} is neither a folder of the archive nor a pinned URI")
        if self.hooks not in (None, HOOKS_FILE):
            raise ValueError(f"its hooks must be {HOOKS_FILE}")
        return self


class PackedFile(_Part):
    size: int = Field(ge=0)
    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class Manifest(_Part):
    # Later releases may add notes at this level without changing the format.
    model_config = ConfigDict(extra="ignore")

    format: int = FORMAT
    packed_by: str
    settings: PackedSettings
    source: Locations
    files: dict[_Path, PackedFile] = Field(max_length=MAX_FILES)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def encode(self) -> bytes:
        values = self.model_dump(exclude_defaults=True) | {"format": _format_of(self.settings.hooks)}
        return (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()

    def settings_at(self, folder: str) -> dict[str, Any]:
        """The settings of this archive when it is unpacked in `folder`."""
        packed = self.settings

        def locate(uri: str) -> str:
            return f"{folder}/{uri}" if uri in packed.folders else uri

        values = packed.model_dump(exclude_defaults=True)
        values |= {key: locate(values[key]) for key in ("model", "adapter") if key in values}
        if packed.adapters:
            values["adapters"] = {name: locate(uri) for name, uri in packed.adapters.items()}
        return values | ({"hooks": f"{folder}/{packed.hooks}"} if packed.hooks else {})


def _format_of(hooks: object) -> int:
    return HOOKS_FORMAT if hooks else FORMAT


def check_manifest_size(size: int, archive: object) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ModelError(f"{MANIFEST} in {archive} has {size} bytes, and the limit is {MAX_MANIFEST_BYTES}")


def parse_manifest(raw: bytes, archive: object) -> Manifest:
    place = f"{MANIFEST} in {archive}"
    values = parse_config(raw, place)
    hooks = isinstance(settings := values.get("settings"), dict) and settings.get("hooks")
    if (version := values.get("format")) != _format_of(hooks):
        raise ModelError(
            f"{archive} has archive format {version!r:.20}, and this release reads format {FORMAT}, or "
            f"{HOOKS_FORMAT} with hooks. Upgrade Marula, or pack the model again."
        )
    try:
        manifest = Manifest.model_validate(values)
    except ValidationError as error:
        field, reason = first_fault(error)
        raise ModelError(f"{place} is not valid at {field!r:.200}: {reason:.200}") from None
    if hooks and HOOKS_FILE not in manifest.files:
        raise ModelError(f"{archive} lacks its hooks, {HOOKS_FILE}; pack it again")
    check_names([*manifest.files, MANIFEST], str(archive))
    return manifest


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    check_manifest_size(path.stat().st_size, folder)
    return parse_manifest(path.read_bytes(), folder)
