"""Decides what goes into an archive."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import ModelError, UsageError
from ..models.servable import check_servable
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import Fetcher, FolderSource, Source
from ..storage.publish import check_target, publish
from ..storage.uris import local_path
from ..torchserve.config import serving_files
from ..weights.checks import check_source
from ..weights.pieces import PlannedFile
from ..weights.shard import paths_of, plan_model, unchanged
from ..weights.sources import name_base
from .convert import convert
from .layout import ADAPTERS_FOLDER, MODEL_FOLDER, is_archive
from .manifest import Locations, Manifest, PackedSettings
from .write import write_archive

# A Hugging Face token, a Google access token, or a private key such as a service account's.
_SECRET = re.compile(
    rb"hf_[A-Za-z]{34}\b|ya29\.[\w-]{50}|-----BEGIN [A-Z ]*PRIVATE KEY-----(\\n|\s)+[\w+/]{32}"
)
_LARGEST_SCANNED = 2**24


@dataclass(frozen=True)
class Packed:
    manifest: Manifest
    # What was found at each source, by the folder that it has, or would have, in the archive.
    sources: Mapping[str, Source] = field(default_factory=dict)


def default_name(uri: str) -> str:
    """A name for an archive, from the last part of a path or URI."""
    path = local_path(uri)
    return _acceptable(path.resolve().name if path else uri.partition("@")[0].rstrip("/").rpartition("/")[2])


def _acceptable(name: str) -> str:
    """As TorchServe wants a model's name."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("_.-") or "model"


def pack(
    settings: Settings,
    target: Path,
    max_shard_size: int,
    thin: bool = False,
    unpacked: bool = False,
    force: bool = False,
) -> Packed:
    """Write the archive `target`. With no model in `settings`, it reads one from its environment."""
    check_target(target, force)
    sources = _find_sources(settings)
    origin = _locations({folder: source.pinned_uri for folder, source in sources.items()}, sources)
    # An adapter may lie in the model's own folder, or have two names. Each folder is packed once.
    homes = {source.pinned_uri: folder for folder, source in reversed(sources.items())}
    inside = {folder: homes[source.pinned_uri] for folder, source in sources.items()}
    places = origin if thin else _locations(inside, {})
    if thin:
        for source in sources.values():
            if isinstance(source, FolderSource):
                raise UsageError(
                    f"--thin needs gs:// URIs or Hub ids, and {source.uri} is local; `marula push` it first"
                )
            check_source(source)
    packed = PackedSettings(**places.model_dump(), **_serving_settings(settings, sources))
    # Pinned, so that what is packed is what the manifest names.
    fetcher = replace(settings.fetcher(), pins=origin.pins)
    local = {} if thin else {folder: _fetched(sources[folder], fetcher) for folder in inside.values()}
    size = sum(source.size for source in local.values())
    inputs = [path for source in local.values() for path in paths_of(source)]
    with publish(target, force, size, inputs) as path, unchanged(inputs):
        texts = serving_files(_acceptable(target.name.removesuffix(".mar")))
        planned = [PlannedFile(name, text.encode()) for name, text in texts.items()]
        for folder, source in local.items():
            limit = max_shard_size if folder == MODEL_FOLDER else None
            for each in plan_model(source, limit, partial(convert, path.parent)):
                _refuse_secrets(each, source)
                planned.append(replace(each, name=f"{folder}/{each.name}"))
        return Packed(write_archive(path, planned, packed, origin, unpacked), sources)


def _find_sources(settings: Settings) -> dict[str, Source]:
    if not (settings.model or settings.named_adapters):
        return {}
    if settings.model and is_archive(settings.model):
        raise UsageError(f"{settings.model} is an archive already; pack the model that it was made from")
    settings = name_base(settings)
    uris = {f"{ADAPTERS_FOLDER}/{name}": uri for name, uri in sorted(settings.named_adapters.items())}
    fetcher = settings.fetcher()
    return {
        folder: fetcher.source(uri) for folder, uri in ({MODEL_FOLDER: str(settings.model)} | uris).items()
    }


def _fetched(source: Source, fetcher: Fetcher) -> FolderSource:
    return source if isinstance(source, FolderSource) else FolderSource(fetcher.model(source.pinned_uri))


def _locations(uris: dict[str, str], sources: Mapping[str, Source]) -> Locations:
    adapters = {
        folder.removeprefix(f"{ADAPTERS_FOLDER}/"): uri for folder, uri in uris.items() if "/" in folder
    }
    return Locations(
        model=uris.get(MODEL_FOLDER),
        adapter=adapters.pop(DEFAULT_ADAPTER, None),
        adapters=adapters,
        pins={
            source.pinned_uri: dict(source.generations) for source in sources.values() if source.generations
        },
    )


def _serving_settings(settings: Settings, sources: Mapping[str, Source]) -> dict[str, Any]:
    chosen = settings.model_dump(
        include={"task", "precision", "quantization", "max_model_len"}, exclude_defaults=True
    )
    if not sources:
        if chosen:
            raise UsageError(f"--{next(iter(chosen)).replace('_', '-')} needs a MODEL to pack")
        return {}
    adapters = {folder.partition("/")[2]: each for folder, each in sources.items() if folder != MODEL_FOLDER}
    sources[MODEL_FOLDER].require_model()
    # Whether to trust a model's own code is for whoever serves the archive to say.
    trusting = settings.model_copy(update={"trust_remote_code": True})
    return {"task": check_servable(trusting, sources[MODEL_FOLDER], adapters).name} | chosen


def _refuse_secrets(file: PlannedFile, source: Source) -> None:
    """Files named like secrets were left out already. This finds one that was pasted into another file."""
    text = (
        b"" if file.name.endswith(".safetensors") or file.size > _LARGEST_SCANNED else b"".join(file.chunks())
    )
    if _SECRET.search(text):
        raise ModelError(f"{file.name} in {source.uri} holds an access token or a private key; take it out")
