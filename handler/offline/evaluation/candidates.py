"""The models to compare, and which of them can share one load."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...adapters.config import adapter_to_merge
from ...archive.layout import is_archive
from ...archive.pack import default_name
from ...archive.read import archive_settings, open_archive
from ...errors import UsageError
from ...settings import BASE_MODEL, DEFAULT_ADAPTER, Settings, load_settings
from ...storage.uris import local_path
from ...upkeep.checkpoints import survey
from ...weights.sources import name_base

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    name: str
    uri: str
    # Their `model` is the base, and their `adapter` is the candidate if that is one.
    settings: Settings
    step: int | None = None
    # A base that nobody named is left out if it cannot answer, as when it lacks a head or a chat template.
    optional: bool = False
    # Likewise a checkpoint that was found in a run, if it is broken.
    in_run: bool = False

    @property
    def identity(self) -> str:
        return self.settings.model_dump_json(exclude={"hf_token"})


@dataclass(frozen=True)
class Finder:
    # Settings such as the precision, for every candidate.
    flags: dict[str, Any]
    environ: dict[str, str]
    # The adapters' base, where it is not the one that they name.
    base: str | None = None

    def candidates(self, uris: list[str]) -> list[Candidate]:
        """The adapters' bases come first."""
        found = {each.identity: each for uri in uris for each in self._in(uri)}
        bases = {}
        for each in found.values():
            if each.settings.adapter and not is_archive(each.uri):
                alone = each.settings.model_copy(update={"adapter": None})
                base = Candidate(BASE_MODEL, str(alone.model), alone, step=0, optional=True)
                bases[base.identity] = replace(base, optional=base.identity not in found)
        listed = [*bases.values(), *(each for key, each in found.items() if key not in bases)]
        uses = Counter(each.name for each in listed)
        return [replace(each, name=each.uri) if uses[each.name] > 1 else each for each in listed]

    def one(self, uri: str, name: str) -> Candidate:
        settings = load_settings(self.flags | {"model": uri}, environ=self.environ)
        if is_archive(uri):
            archive = archive_settings(open_archive(uri, settings.fetcher()))
            settings = load_settings(self.flags, archive, self.environ)
        settings = name_base(settings)
        if self.base and settings.adapter and not is_archive(uri):
            settings = settings.model_copy(update={"model": self.base})
        places: dict[str, Any] = {
            "model": _absolute(settings.model),
            "adapter": _absolute(settings.adapter),
            "adapters": {},
        }
        return Candidate(name, uri, settings.model_copy(update=places))

    def _in(self, uri: str) -> Iterator[Candidate]:
        folder = local_path(uri)
        checkpoints = survey(folder).checkpoints if folder and folder.is_dir() else []
        if not (folder and checkpoints):
            yield self.one(uri, folder.resolve().name if folder else default_name(uri))
            return
        if all(each.flaw for each in checkpoints):
            raise UsageError(
                f"{uri} holds no complete checkpoint; {checkpoints[0].path.name}: {checkpoints[0].flaw}"
            )
        for each in sorted(checkpoints, key=lambda each: (each.path.parent, each.number)):
            name = each.path.relative_to(folder.resolve())
            if each.flaw:
                log.warning("%s is left out: %s", name, each.flaw)
            else:
                yield replace(self.one(str(folder / name), name.as_posix()), step=each.number, in_run=True)


def _absolute(uri: str | None) -> str | None:
    path = local_path(uri) if uri else None
    return str(path.resolve()) if path else uri


def loads(candidates: list[Candidate]) -> Iterator[tuple[Settings, dict[str, Candidate]]]:
    """The settings of each load, and its candidates by the `adapter` that a request gives for them."""
    groups: dict[str, dict[str, Candidate]] = defaultdict(dict)
    for number, each in enumerate(candidates):
        settings = each.settings
        folders: dict[str, Path] = {}
        if settings.adapter:
            folders[DEFAULT_ADAPTER] = settings.fetcher().model(settings.adapter)
        if adapter_to_merge(settings, folders):
            yield settings, {DEFAULT_ADAPTER: each}
            continue
        shared = replace(each, settings=settings.model_copy(update={"adapter": None})).identity
        first = not any(other.settings.adapter for other in groups[shared].values())
        # The default adapter tells the task, where the base does not.
        groups[shared][BASE_MODEL if not folders else DEFAULT_ADAPTER if first else f"adapter{number}"] = each
    for group in groups.values():
        uris = {name: each.settings.adapter for name, each in group.items() if name != BASE_MODEL}
        adapters = {"adapter": uris.pop(DEFAULT_ADAPTER, None), "adapters": uris}
        yield next(iter(group.values())).settings.model_copy(update=adapters), group
