"""Finds the archive that a model's location stands for, and the settings with which it is served."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..settings import Settings, load_settings, variables_of
from ..storage.progress import abridge
from ..storage.selection import MODEL_CONFIGS
from ..storage.uris import is_gcs, local_path
from .layout import is_archive
from .read import archive_settings, open_archive


def served_settings(
    flags: Mapping[str, Any] | None, archive: Path | None = None, environ: Mapping[str, str] = os.environ
) -> tuple[Settings, str | None]:
    """The settings with those of their archive, if the model is one, and then also the archive's name."""
    packed = archive_settings(archive) if archive else None
    settings = load_settings(flags, packed, environ)
    location = None if packed else archive_location(settings)
    if location is None:
        return settings, None
    packed = archive_settings(open_archive(location, settings.fetcher()))
    # An archive with no model takes it from the first variable that does not point at the archive.
    pointers = [name for name in variables_of("model") if environ.get(name, "").strip() == settings.model]
    environ = {name: value for name, value in environ.items() if name not in pointers}
    return load_settings(flags, packed, environ), location if packed.keys() - {"hooks"} else None


def archive_location(settings: Settings) -> str | None:
    """The model's URI if it is an archive, or that of the .mar in a folder or prefix that holds no model."""
    uri = settings.model
    if uri is None or is_archive(uri):
        return uri
    if not (is_gcs(uri) or local_path(uri)):
        return None
    source = settings.fetcher().source(uri)
    names = [name for name in (*source.files, *source.skipped) if "/" not in name]
    archives = sorted(name for name in names if name.lower().endswith(".mar"))
    if not archives or any(name in MODEL_CONFIGS for name in names):
        return None
    if len(archives) > 1:
        raise UsageError(
            f"{uri} holds several archives ({abridge(archives)}); name one, or keep only one there"
        )
    return f"{uri.rstrip('/')}/{archives[0]}"
