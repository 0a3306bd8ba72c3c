"""The facts of whatever MODEL may name: a model, an adapter or an archive, local or remote."""

import io
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..settings import DEFAULT_ADAPTER, Settings, load_settings
from ..storage import Source
from ..storage.uris import local_path
from ..tasks.vetting import vet
from ..weights.facts import Facts, read_facts
from ..weights.sources import name_base
from .layout import is_archive

_READ_AHEAD = 2**16


def facts_of(settings: Settings) -> tuple[Settings, Facts]:
    """The settings that would be served, and the facts of their model, which must be servable."""
    settings, model, adapters = sources_of(settings)
    vet(settings, model, adapters)
    return settings, read_facts(model, adapters.get(DEFAULT_ADAPTER))


def sources_of(settings: Settings) -> tuple[Settings, Source, dict[str, Source]]:
    """The settings that would be served, with their model and adapters. No weights are downloaded."""
    packed: dict[str, Source] = {}
    if settings.model and is_archive(settings.model):
        uri = settings.model
        values, packed = _look_inside(uri, settings)
        if "model" not in values:
            raise UsageError(f"{uri} holds no model: it serves the one that MODEL_ID names when it starts")
        chosen = settings.model_dump(exclude_defaults=True, exclude={"model"})
        settings = load_settings(chosen, values, environ={})
    else:
        settings = name_base(settings)

    def source(uri: str) -> Source:
        return packed.get(uri) or settings.fetcher().source(uri)

    adapters = {name: source(uri) for name, uri in settings.named_adapters.items()}
    return settings, source(str(settings.model)), adapters


def _look_inside(uri: str, settings: Settings) -> tuple[dict[str, Any], dict[str, Source]]:
    """An archive's settings, and the folders in it that can be read only through it."""
    from .read import Mar, archive_settings

    if (path := local_path(uri)) and path.is_dir():
        return archive_settings(path), {}
    if not (path or uri.startswith("gs://")):
        raise UsageError(f"{uri} does not exist")
    mar = Mar(io.BufferedReader(_RangedFile(settings.fetcher().source(uri)), _READ_AHEAD), uri)
    folders = mar.manifest.settings.folders
    return mar.manifest.settings_at(uri), {
        f"{uri}/{folder}": _PackedFolder(mar, folder) for folder in folders
    }


class _RangedFile(io.RawIOBase):
    """The one file of a source, for zipfile to seek in."""

    def __init__(self, source: Source) -> None:
        self._source, self._name, self._position = source, next(iter(source.files)), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("it is too short")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        content = self._source.read(self._name, self._position, len(buffer))
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class _PackedFolder(Source):
    def __init__(self, mar: Any, folder: str) -> None:
        self._mar, self._prefix = mar, f"{folder}/"
        self.uri = self.pinned_uri = f"{mar.name}/{folder}"
        inside = [name for name in mar.sizes if name.startswith(self._prefix)]
        self.files = {name.removeprefix(self._prefix): mar.sizes[name] for name in inside}
        self.skipped = []

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        content: bytes = self._mar.read(self._prefix + name, start, length or self.files[name])
        return content

    def download(self, folder: Path) -> None:
        raise UsageError(f"{self.uri} is part of an archive, which is unpacked whole")
