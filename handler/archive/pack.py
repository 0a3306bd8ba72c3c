"""Decides what goes into an archive."""

import ast
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import Fetcher, FolderSource, Source
from ..storage.publish import check_target, publish
from ..storage.secrets import refuse_secrets
from ..storage.shipping import shippable
from ..storage.uris import local_path
from ..tasks.vetting import vet
from ..torchserve.config import serving_files
from ..weights.checks import check_source
from ..weights.pieces import PlannedFile
from ..weights.shard import paths_of, plan_model, unchanged
from ..weights.sources import name_base
from .convert import convert
from .layout import ADAPTERS_FOLDER, HOOKS_FILE, MODEL_FOLDER, is_archive
from .manifest import Locations, Manifest, PackedSettings
from .write import write_archive

_CHECKPOINT = re.compile(r"checkpoint-\d+|samples_\d+|last-checkpoint")


@dataclass(frozen=True)
class Packed:
    manifest: Manifest
    # What was found at each source, by the folder that it has, or would have, in the archive.
    sources: Mapping[str, Source] = field(default_factory=dict)


def default_name(uri: str) -> str:
    """The last part of a path or URI. A checkpoint's name says too little, so its run's goes before it."""
    path = local_path(uri)
    *above, name = (path.resolve().as_posix() if path else uri.partition("@")[0]).rstrip("/").split("/")
    return _acceptable(f"{above[-1]}-{name}" if above and _CHECKPOINT.fullmatch(name) else name)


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
    include: Sequence[str] = (),
) -> Packed:
    """Write the archive `target`. With no model in `settings`, it reads one from its environment."""
    check_target(target, force)
    if thin and include:
        raise UsageError("a --thin archive holds no files, so it takes no --include")
    sources = _find_sources(settings) if thin else shippable(_find_sources(settings), include)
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
    models = {folder: source.without_included() for folder, source in sources.items()}
    hooks = hooks_source(settings) if settings.hooks else None
    serving = _serving_settings(settings, models)
    packed = PackedSettings(**places.model_dump(), **serving, hooks=HOOKS_FILE if hooks else None)
    fetcher = settings.fetcher()
    local = {} if thin else {folder: _fetched(sources[folder], fetcher) for folder in inside.values()}
    size = sum(source.size for source in local.values())
    inputs = [path for source in local.values() for path in paths_of(source)]
    with publish(target, force, size, inputs) as path, unchanged(inputs):
        texts = serving_files(_acceptable(target.name.removesuffix(".mar")))
        planned = [PlannedFile(name, text.encode()) for name, text in texts.items()]
        planned += [PlannedFile(HOOKS_FILE, hooks.read(min(hooks.files)))] if hooks else []
        for folder, source in local.items():
            refuse_secrets(source)
            limit = max_shard_size if folder == MODEL_FOLDER else None
            for each in plan_model(source, limit, partial(convert, path.parent)):
                planned.append(replace(each, name=f"{folder}/{each.name}"))
        return Packed(write_archive(path, planned, packed, origin, unpacked), sources)


def hooks_source(settings: Settings) -> FolderSource:
    """The one file of hooks, checked without running it: it may import what only the server has."""
    path = settings.fetcher().file(str(settings.hooks))
    source = FolderSource(path)
    try:
        ast.parse(source.read(path.name))
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"the hooks in {settings.hooks} are not valid Python: {error}") from None
    refuse_secrets(source)
    return source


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
    if isinstance(source, FolderSource):
        return source
    local = FolderSource(fetcher.download(source)).only(source.files)
    local.included = source.included
    return local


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
    return {"task": vet(trusting, sources[MODEL_FOLDER], adapters).name} | chosen
