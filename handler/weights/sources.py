"""From settings to the model and its adapters. An adapter alone is enough: its config names its base."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ..errors import StorageError, UsageError
from ..settings import Settings
from ..storage import Fetcher, remedies
from ..storage.selection import is_weights
from ..storage.source import FolderSource, Source
from ..storage.uris import COMMIT
from .configs import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG, check_config_size, parse_config
from .formats import require_adapter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sources:
    # Their `model` is the base's URI, and their `named_adapters` are the adapters' URIs.
    settings: Settings
    model: Path
    adapters: dict[str, Path]


Vet = Callable[[Settings, Source, dict[str, Source]], object]


def resolve_sources(settings: Settings, vet: Vet | None = None) -> Sources:
    """Fetch the model and the adapters. `vet` may refuse them before the model is downloaded."""
    fetcher = settings.fetcher()

    def check(source: Source) -> None:
        if vet and not source.files.keys().isdisjoint((CONFIG, PIPELINE_CONFIG)):
            named = _name_base(settings, lambda uri: source if uri == source.uri else fetcher.source(uri))
            if named.model == source.uri:
                vet(named, source, {name: fetcher.source(uri) for name, uri in named.named_adapters.items()})

    fetch = cache(lambda uri: fetcher.model(uri, check))
    named = _name_base(settings, lambda uri: FolderSource(fetch(uri)))
    adapters = {name: fetch(uri) for name, uri in named.named_adapters.items()}
    try:
        return Sources(named, fetch(str(named.model)), adapters)
    except (StorageError, UsageError) as error:
        if named.model == settings.model:
            raise
        remedy = "If it is elsewhere now, give it as MODEL and the adapter with --adapter"
        raise type(error)(f"the adapter's base cannot be fetched: {error}\n{remedy}") from error


def name_base(settings: Settings) -> Settings:
    """The settings that `resolve_sources` would hold, found without downloading any weights."""
    return _name_base(settings, settings.fetcher().source)


def _name_base(settings: Settings, look_at: Callable[[str], Source]) -> Settings:
    if settings.model is None:
        bases = {_base_of(uri, look_at(uri), settings.fetcher()) for uri in settings.named_adapters.values()}
        if not bases:
            raise UsageError("no model was given; name one, or set MODEL_ID")
        if len(bases) > 1:
            raise UsageError(
                f"the adapters name different bases ({', '.join(sorted(bases))}); give one as MODEL"
            )
        return settings.model_copy(update={"model": bases.pop()})

    source = look_at(settings.model)
    if ADAPTER_CONFIG not in source.files:
        return settings
    if CONFIG in source.files and any(
        is_weights(name) and "adapter_model" not in name for name in source.files
    ):
        # transformers, too, applies an adapter that lies beside the weights.
        return settings.model_copy(update={"adapter": settings.adapter or settings.model})
    if settings.adapter not in (None, settings.model):
        raise UsageError(
            f"{settings.model} is itself an adapter, so there are two default ones; use --adapter NAME=URI"
        )
    base = _base_of(settings.model, source, settings.fetcher())
    return settings.model_copy(update={"model": base, "adapter": settings.model})


def _base_of(uri: str, source: Source, fetcher: Fetcher) -> str:
    config = {}
    if remedies.other_format(source) or remedies.folders_inside(source):
        require_adapter(source)
    if ADAPTER_CONFIG in source.files:
        place = f"{ADAPTER_CONFIG} in {uri}"
        check_config_size(place, source.files[ADAPTER_CONFIG])
        config = parse_config(source.read(ADAPTER_CONFIG), place)
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not (base and isinstance(base, str)):
        raise UsageError(f"{uri} does not name its base model; give that as MODEL, and this with --adapter")
    on_hub = not (Path(base).is_absolute() or Path(base).exists() or "://" in base)
    return base_at(base, revision, fetcher.source) if on_hub else base


def base_at(base: str, revision: object, look_at: Callable[[str], Source]) -> str:
    """The Hub id of an adapter's base. Some trainers leave a note in `revision`."""
    if not (revision and isinstance(revision, str)):
        return base
    uri = f"{base}@{revision}"
    # A commit that is gone was a real revision, and no other may stand in for it.
    if not COMMIT.fullmatch(revision):
        from ..storage.hub_errors import UnknownRevision

        try:
            look_at(uri)
        except (UnknownRevision, UsageError):
            log.warning(
                "%s has no revision %r, which its adapter names. Using its main branch", base, revision
            )
            return base
        except StorageError:
            # Whoever fetches the base reports this, with the remedy.
            pass
    return uri
