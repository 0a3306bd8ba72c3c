"""The folder or gs:// prefix from which requests may name adapters. It is read on other threads."""

import gc
import logging
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ..errors import BadRequest, MarulaError, ModelError, StorageError, UsageError
from ..storage import Fetcher
from ..storage.selection import is_model_folder
from ..storage.source import Absent, walk
from ..storage.uris import is_gcs
from ..weights.configs import ADAPTER_CONFIG, CONFIG, PIPELINE_CONFIG
from .version import Stamps, Version, shapes_answers

log = logging.getLogger(__name__)

MAX_NAME_LENGTH = 1024
# How long a bucket's listing is believed. A folder is looked at for each request.
BUCKET_FRESH_SECONDS = 5.0
# How long a request waits to hear whether a loaded adapter has changed, before it takes the loaded one.
PATIENCE_SECONDS = 2.0
# How long a change to only some of an adapter's files waits for the rest.
FOLDER_SETTLE_SECONDS = 5.0
BUCKET_SETTLE_SECONDS = 10.0


@dataclass(frozen=True)
class Lookup:
    future: Future[Version]
    started: float
    known: Version | None

    def version(self) -> Version | None:
        """The adapter's files, or None while they are being fetched. It raises if there are none."""
        if not self.future.done():
            return self.known if time.monotonic() - self.started > PATIENCE_SECONDS else None
        if self.known and isinstance(self.future.exception(), StorageError):
            return self.known
        return self.future.result()


class AdapterRoot:
    def __init__(self, uri: str, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._folder = None if is_gcs(uri) else Path(uri).expanduser().absolute()
        if self._folder and not self._folder.is_dir():
            raise UsageError(f"the adapter root {uri} is neither a folder nor a gs:// prefix")
        self._prefix = f"{str(self._folder or uri).rstrip('/')}/"
        self._pool = ThreadPoolExecutor(8, "marula-adapters")
        self._lookups: dict[str, Lookup] = {}
        self._versions: weakref.WeakValueDictionary[str, Version] = weakref.WeakValueDictionary()

    def name_of(self, asked: str) -> str:
        """An adapter's path below the root, given that or its full URI."""
        name = asked.removeprefix(self._prefix).removesuffix("/")
        climbs = not {"", ".", ".."}.isdisjoint(name.split("/"))
        if climbs or "\\" in name or not name.isprintable() or len(name) > MAX_NAME_LENGTH:
            raise BadRequest("it is neither a known name nor a path under the adapter root", "adapter")
        return name

    def look_up(self, name: str) -> Lookup:
        now, fresh = time.monotonic(), 0 if self._folder else BUCKET_FRESH_SECONDS
        self._lookups = {
            key: each
            for key, each in self._lookups.items()
            if not each.future.done() or now - each.started < fresh
        }
        if name not in self._lookups:
            known = self._versions.get(name)
            self._lookups[name] = Lookup(self._pool.submit(self._find, name, known), now, known)
        return self._lookups[name]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _find(self, name: str, known: Version | None) -> Version:
        version = self._in_folder(self._folder, name, known) if self._folder else self._in_bucket(name, known)
        self._versions[name] = version
        return version

    def _in_folder(self, root: Path, name: str, known: Version | None) -> Version:
        path, stamps = _stamp_folder(root, name)
        if known and not known.stale and (known.folder, known.stamps) == (path, stamps):
            return known
        now = time.time()
        ages = [max(0, now - stamp.changed_ns / 1e9) for stamp in stamps.values()] or [0]
        return Version(
            name,
            stamps,
            path,
            settles_in=FOLDER_SETTLE_SECONDS - min(ages),
            uneven=max(ages) - min(ages) > FOLDER_SETTLE_SECONDS,
            restamp=partial(_restamp, root, name, path),
        )

    def _in_bucket(self, name: str, known: Version | None) -> Version:
        uri, stamps = self._prefix + name, {}
        try:
            source = self._fetcher.source(uri)
            stamps = {file: each for file, each in source.generations.items() if shapes_answers(file)}
            if known and known.stamps == stamps:
                return known
            if ADAPTER_CONFIG not in source.files and source.files.keys() & {CONFIG, PIPELINE_CONFIG}:
                raise BadRequest(f"{name!r} is a whole model, not an adapter", "adapter")
            # The client's errors leave cycles of frames, which keep old versions and so their downloads.
            gc.collect()
            source.require_model()
            # Pinned, so that the download is of the files that were stamped.
            folder = replace(self._fetcher, pins={uri: source.generations}).model(uri)
        except (Absent, UsageError):
            raise _absent(name) from None
        except ModelError as error:
            if known is None:
                raise _absent(name) from None
            if known.refusal == str(error):
                return known
            return Version(name, stamps, known.folder, BUCKET_SETTLE_SECONDS, refusal=str(error))
        except StorageError as error:
            log.warning("The adapter %r cannot be fetched: %s", name, error)
            raise StorageError(f"the adapter {name!r} cannot be fetched; the server's log says why") from None
        version = Version(name, stamps, folder, BUCKET_SETTLE_SECONDS)
        weakref.finalize(version, _discard, self._fetcher, folder)
        return version


class _FileStamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def _stamp_folder(root: Path, name: str) -> tuple[Path, dict[str, _FileStamp]]:
    stamps = {}
    try:
        root, path = root.resolve(), (root / name).resolve(strict=True)
        if not path.is_relative_to(root):
            raise _absent(name)
        files = {each: path / each for each in walk(path, is_model_folder)} if path.is_dir() else {name: path}
        for each, file in files.items():
            if not file.resolve().is_relative_to(root):
                raise BadRequest(f"{name!r} holds a link that leaves the adapter root", "adapter")
            # A writer may remove a file after it was listed.
            with suppress(FileNotFoundError):
                if shapes_answers(each) and file.is_file():
                    status = file.stat()
                    stamps[each] = _FileStamp(
                        status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
                    )
    except (OSError, RuntimeError):  # RuntimeError is a loop of links.
        raise _absent(name) from None
    return path, stamps


def _restamp(root: Path, name: str, path: Path) -> Stamps | None:
    with suppress(BadRequest):
        found, stamps = _stamp_folder(root, name)
        return stamps if found == path else None
    return None


def _absent(name: str) -> MarulaError:
    return BadRequest(f"there is no adapter {name!r} under the adapter root", "adapter")


def _discard(fetcher: Fetcher, folder: Path) -> None:
    fetcher.release(folder)
    fetcher.cache.remove(folder.parent)
