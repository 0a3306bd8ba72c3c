"""Turns a URI into local files. Google's and the Hub's clients are imported only for their own URIs."""

import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..errors import UsageError
from . import locks
from .cache import Cache, default_cache_dir
from .progress import format_size
from .source import FolderSource, Source
from .uris import is_gcs, local_path, parse_hub_id

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetcher:
    """Safe to call from several threads and processes.

    This process holds each path that it is given, so that no cleaning removes it, until `release`.
    """

    cache_dir: Path = field(default_factory=default_cache_dir)
    hf_token: str | None = field(default=None, repr=False)
    pins: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    # Whether `model` takes every file of a folder in a bucket.
    fetch_all: bool = False

    @property
    def cache(self) -> Cache:
        return Cache(self.cache_dir)

    def source(self, uri: str, everything: bool = False) -> Source:
        """List the model at `uri`, or with `everything` all its files, and download nothing."""
        if path := local_path(uri):
            return FolderSource(path, everything)
        if is_gcs(uri):
            from .gcs import GcsSource

            return GcsSource(uri, self.pins.get(uri), everything)
        parse_hub_id(uri)
        from .hub import HubSource

        return HubSource(uri, self.hf_token, everything)

    def model(self, uri: str, check: Callable[[Source], object] = lambda source: None) -> Path:
        """A local folder that holds the model or adapter at `uri`. A local folder is used where it is.

        For a single file, such as a diffusion LoRA, it is a folder that holds that file alone.
        `check` is called only before a download, which it stops by raising.
        """
        if path := local_path(uri):
            if not path.is_dir():
                return self._folder_around(path.absolute())
            # It may be a snapshot in the Hub's cache, or a checkpoint that `marula prune` would remove.
            with suppress(OSError):
                locks.hold(path, ours=False)
            return path
        if is_gcs(uri):
            return self._from_bucket(uri, single=False, check=check)
        parse_hub_id(uri)
        from .hub import HubSource

        source = HubSource(uri, self.hf_token)
        source.require_model()
        if source.missing:
            check(source)
        return self.download(source)

    def download(self, source: Source) -> Path:
        """A local folder with the files of a remote source, as they were when it was listed."""
        if source.generations:
            return replace(self, pins={source.uri: source.generations}).model(source.uri)
        from .hub import HubSource

        assert isinstance(source, HubSource)
        if source.missing:
            _announce(source)
        return source.fetch()

    def file(self, uri: str) -> Path:
        """A local copy of one file, such as a .mar."""
        if is_gcs(uri):
            return self._from_bucket(uri, single=True) / uri.rpartition("/")[2]
        path = local_path(uri)
        if not (path and path.is_file()):
            raise UsageError(f"{uri} is no file; give a local path or a gs:// object")
        return path

    def release(self, path: Path) -> None:
        """Let cleaning remove what one call of `model` or `file` returned."""
        locks.release(path)

    def _folder_around(self, file: Path) -> Path:
        status = file.stat()
        key = f"{file}\n{status.st_size}\n{status.st_mtime_ns}"
        return self.cache.entry("links", key, str(file), lambda folder: (folder / file.name).symlink_to(file))

    def _from_bucket(self, uri: str, single: bool, check: Callable[[Source], object] | None = None) -> Path:
        pins = self.pins.get(uri)

        def listing() -> Source:
            from .gcs import GcsSource

            source = GcsSource(uri, pins, single=single)
            if not single:
                source.require_model()
            return source.only(source.all_names()) if self.fetch_all else source

        # Pins say which entry is meant, so a cached one needs no bucket.
        listed = None if pins else listing()

        def fill(folder: Path) -> None:
            source = listed or listing()
            if check:
                check(source)
            _announce(source)
            source.download(folder)

        origin = uri.rstrip("/")
        key = json.dumps([origin, dict(listed.generations if listed else pins or {})], sort_keys=True)
        return self.cache.entry("gcs", key, origin, fill, resume=True)


def _announce(source: Source) -> None:
    log.info("Fetching %s (%s): %s", source.uri, format_size(source.size), source.summary())
