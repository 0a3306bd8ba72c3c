"""Proves that an archive is whole, and that it answers as the model that it was made from."""

import gc
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..descriptions import reference_class
from ..errors import MarulaError, ModelError, UsageError
from ..messages import Json
from ..settings import BASE_MODEL, DEFAULT_ADAPTER, Settings, load_settings
from ..storage import FolderSource, locks
from ..storage.progress import abridge, format_size
from ..storage.publish import disk_errors, remove
from ..storage.uris import local_path
from ..tasks.base import ModelSpec
from ..torchserve.launcher import JAVA_ADVICE, find_java
from ..weights.checks import check_complete
from ..weights.facts import read_facts
from ..weights.sets import weight_sets
from ..weights.sources import Sources, name_base, resolve_sources
from .answers import Asked, Files, ask, judge
from .hook_check import HookCheck
from .integrity import check_hashes, check_serving_files, differences
from .layout import is_archive
from .manifest import Manifest, read_manifest
from .read import archive_settings, open_mar
from .report import Check
from .trial import in_process, on_torchserve, stage, trial_environment


@dataclass(frozen=True)
class Verification:
    uri: str
    # How to fetch and run. Their model and adapters, if any, replace the sources that the archive names.
    settings: Settings
    instances: list[Json] = field(default_factory=list)
    tolerance: float | None = None

    def checks(self) -> Iterator[Check]:
        """One after another. It stops at a fault that makes the rest pointless."""
        if not is_archive(self.uri):
            raise UsageError(f"{self.uri} is neither a .mar nor a folder that `marula pack --unpacked` wrote")
        with _scratch(self.settings.fetcher().cache.root / "verify") as scratch:
            subject = "hashes"
            try:
                folder, manifest = self._open(scratch)
                yield Check("ok", subject, f"{len(manifest.files)} files, {format_size(manifest.size)}")
                subject = "serving files"
                check_serving_files(folder, manifest)
                yield Check("ok", subject, "the entry file and TorchServe's configs are Marula's own")
                hooks = HookCheck(self.instances)
                yield from filter(None, [hooks.before(folder, manifest, self.settings)])
                if not manifest.settings.uris:
                    yield Check("unchecked", "answers", "the archive holds no model")
                    return
                subject = "weights"
                stage(folder, manifest, scratch / "staged", self.settings.trust_remote_code)
                environ = trial_environment(self.settings)
                packed = resolve_sources(
                    load_settings(archive=archive_settings(scratch / "staged"), environ=environ)
                )
                for each in _folders(packed).values():
                    check_complete(each)
                yield Check("ok", subject, "every index, shard and header is there and agrees")
            except ModelError as error:
                yield Check("failed", subject, str(error))
                return
            sources = _folders(packed)
            for name, origin, check in self._sources(manifest, packed):
                sources |= {name: origin} if origin else {}
                yield check
            yield from self._answers(scratch / "staged", environ, packed, sources, hooks)

    def _open(self, scratch: Path) -> tuple[Path, Manifest]:
        if (path := local_path(self.uri)) and path.is_dir():
            manifest = read_manifest(path)
            check_hashes(path, manifest)
            return path, manifest
        # Not through the cache, whose copy says nothing about this file.
        with (
            open_mar(self.settings.fetcher().file(self.uri), self.uri) as mar,
            disk_errors(self.uri, scratch),
        ):
            mar.unpack(scratch / "archive")
            return scratch / "archive", mar.manifest

    def _sources(self, manifest: Manifest, packed: Sources) -> Iterator[tuple[str, Path | None, Check]]:
        """The folder to compare the base and each adapter with. Out of reach, it is the archive's own.

        A default adapter that is given for an archive without one is taken to be merged into its weights.
        """
        named = name_base(self.settings) if self.settings.model else self.settings
        given = ({BASE_MODEL: named.model} if named.model else {}) | named.named_adapters
        recorded = {BASE_MODEL: manifest.source.model} | manifest.source.named_adapters
        fetcher, merged = self.settings.fetcher(), None
        for name, uri in (recorded | given).items():
            if name in _folders(packed):
                continue
            if name == DEFAULT_ADAPTER and name not in recorded:
                merged = uri
                detail = f"the archive has no default adapter, so {uri} must be merged into its weights"
                yield name, fetcher.model(str(uri)), Check("note", f"source of {name}", detail)
            else:
                yield name, None, Check("failed", f"source of {name}", f"the archive lacks the adapter {uri}")
        pinned = replace(fetcher, pins=manifest.source.pins)
        for name, own in _folders(packed).items():
            subject = f"source of {name}"
            try:
                if not (uri := given.get(name) or recorded.get(name)):
                    raise UsageError("the archive names none")
                origin = (fetcher if name in given else pinned).model(uri)
                check_complete(origin)
            except MarulaError as error:
                if name in given:
                    raise
                remedy = "--against MODEL" if name == BASE_MODEL else f"--adapter {name}=URI"
                consequence = f"Its answers are compared with its own packed files instead; give {remedy}."
                yield name, own, Check("unchecked", subject, f"out of reach ({error}). {consequence}")
                continue
            source = FolderSource(origin)
            different = differences(FolderSource(own), source) if origin != own else []
            if merged and name == BASE_MODEL and name in given and not different and not _is_pickled(source):
                yield name, origin, Check("failed", subject, f"it is {uri} itself, with no adapter merged")
            elif different:
                # What the user names may be the model before it was merged, cast or quantized.
                detail = f"{uri} differs in {abridge(different)}"
                yield name, origin, Check("note" if name in given else "failed", subject, detail)
            else:
                same = "config and tokenizer" if _is_pickled(source) else "tensors, config and tokenizer"
                yield name, origin, Check("ok", subject, f"the same {same} as {uri}")

    def _answers(
        self,
        staged: Path,
        environ: dict[str, str],
        packed: Sources,
        sources: dict[str, Path],
        hooks: HookCheck,
    ) -> Iterator[Check]:
        backend = self.settings.backend
        java = backend != "embedded" and find_java()
        if backend == "torchserve" and not java:
            raise UsageError(JAVA_ADVICE)
        if not java:
            reason = "the embedded back end was asked for" if backend == "embedded" else JAVA_ADVICE
            yield Check("unchecked", "TorchServe", f"{reason}, so the archive runs in this process")
        with ExitStack() as stack:
            try:
                trial = stack.enter_context((on_torchserve if java else in_process)(staged, environ))
            except Exception as error:
                kind = "" if isinstance(error, MarulaError) else f"{type(error).__name__}: "
                yield Check("failed", "start", f"{kind}{error}")
                return
            served = trial.served
            where = f"{served['device']}, behind TorchServe" if java else served["device"]
            yield Check("ok", "start", f"{served['task']} in {served['precision']} on {where}")
            yield from filter(None, [hooks.round_trip(trial)])
            if reference_class(served["task"]) is None:
                yield Check("unchecked", "answers", f"no package registers a reference for {served['task']}")
                return
            spec = _reference_spec(packed.settings, served, sources)
            own = replace(spec, folder=packed.model, adapters=packed.adapters)
            merged = None if DEFAULT_ADAPTER in packed.adapters else sources.get(DEFAULT_ADAPTER)
            outcomes = []
            for name in _folders(packed):
                source = Files(spec, merged if name == BASE_MODEL else sources[name])
                outcomes.append(
                    ask(trial, name, source, Files(own, own.adapters.get(name)), hooks.comparable)
                )
        del trial
        mode = packed.settings.quantization or read_facts(FolderSource(packed.model)).quantization
        while outcomes:
            # Each reference is dropped before the next one loads.
            outcome = outcomes.pop(0)
            gc.collect()
            yield judge(outcome, mode, self.tolerance) if isinstance(outcome, Asked) else outcome


@contextmanager
def _scratch(root: Path) -> Iterator[Path]:
    """A folder on the cache's disk, because the system's temporary one may be in memory."""
    folder = root / uuid.uuid4().hex
    with ExitStack() as stack:
        with disk_errors("the unpacked archive", root):
            for left_by_a_kill in root.glob("*"):
                with locks.claim(left_by_a_kill) as unused:
                    if unused:
                        remove(left_by_a_kill)
            stack.enter_context(locks.locked(folder))
        stack.callback(remove, folder)
        yield folder


def _is_pickled(source: FolderSource) -> bool:
    return any(each.pickled for each in weight_sets(source))


def _folders(sources: Sources) -> dict[str, Path]:
    """By the name that a request uses for each."""
    return {BASE_MODEL: sources.model} | sources.adapters


def _reference_spec(settings: Settings, served: Json, sources: dict[str, Path]) -> ModelSpec:
    import torch

    from ..models.library_defaults import set_library_defaults

    set_library_defaults()
    adapters = {name: folder for name, folder in sources.items() if name != BASE_MODEL}
    dtype = getattr(torch, served["precision"])
    return ModelSpec(sources[BASE_MODEL], settings, torch.device(served["device"]), dtype, adapters)
