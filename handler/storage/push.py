"""Uploads a file or a folder to a bucket."""

import io
import posixpath
import threading
from collections.abc import Collection, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from google.api_core.exceptions import PreconditionFailed
from google.cloud.storage import Blob
from google.cloud.storage.exceptions import DataCorruption

from ..errors import StorageError, UsageError
from . import selection
from .bucket import TIMEOUT, explained, list_folder, locate, retry, uri_of
from .download import extend_crc32c, has_crc32c
from .progress import Advance, abridge, progress
from .source import FolderSource, check_names

PARALLEL_FILES = 8
# Each upload holds one chunk in memory.
CHUNK = 16 << 20
_ROLE = "roles/storage.objectUser"


@dataclass(frozen=True)
class Pushed:
    uri: str
    uploaded: list[str]
    unchanged: list[str]
    size: int


class _Watched(io.FileIO):
    """A file that reports how far an upload has read it, and can stop that upload."""

    def __init__(self, path: Path, advance: Advance, cancelled: threading.Event) -> None:
        try:
            super().__init__(path)
        except OSError as error:
            raise StorageError(f"cannot read {path}: {error.strerror}") from error
        self.path, self._advance, self._cancelled, self._reported = path, advance, cancelled, 0

    def read(self, size: int | None = -1) -> bytes:
        if self._cancelled.is_set():
            raise CancelledError
        self._advance(self.tell() - self._reported)
        self._reported = self.tell()
        return super().read(size)

    def __exit__(self, *error: object) -> None:
        self._advance(self.tell() - self._reported)
        self.close()


def push(path: Path, uri: str, force: bool = False) -> Pushed:
    """Copy all of a folder to under `uri`, or a file to `uri` (into it, if it ends in a slash).

    Objects that are already the same are left, so a second run goes on from where the first broke off.
    One that differs is replaced only with `force`. Nothing is deleted.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    source = FolderSource(path, everything=True)
    if not source.files:
        raise UsageError(f"{path} holds no files")
    check_names(source.files, str(path))
    bucket, place = locate(uri)
    prefix = f"{place.rstrip('/')}/".lstrip("/")
    exact = path.is_file() and place and not place.endswith("/")
    targets = {name: place if exact else prefix + name for name in source.files}
    with explained(uri, _ROLE):
        if path.is_dir():
            existing = list_folder(bucket, prefix)
            _refuse_shadowed(source, existing, uri)
        else:
            uri = f"gs://{bucket.name}/{targets[path.name]}"
            found = bucket.get_blob(targets[path.name], retry=retry(), timeout=TIMEOUT)
            existing = {path.name: found} if found else {}

    def upload(name: str) -> None:
        blob = bucket.blob(targets[name], chunk_size=CHUNK)
        with _Watched(source.root / name, advance, cancelled) as file:
            # Zero means that there must be no such object: a rival's upload is never overwritten unseen.
            _upload(file, blob, existing[name].generation if name in existing else 0)

    cancelled = threading.Event()
    with ThreadPoolExecutor(PARALLEL_FILES, "marula-push") as pool, ExitStack() as ending:
        ending.callback(cancelled.set)
        same = pool.map(lambda name: _is_same(source.root / name, existing.get(name)), source.files)
        changed = [name for name, is_same in zip(source.files, same, strict=True) if not is_same]
        if not force and (clashes := [targets[name] for name in changed if name in existing]):
            raise UsageError(
                f"gs://{bucket.name} already holds other content at {abridge(clashes)}. "
                "Choose another place, or replace it with --force."
            )
        size = sum(source.files[name] for name in changed)
        with progress(uri, size) as advance:
            # Weights go last: a model without all of them is refused, so half a push is never served.
            for weights in (False, True):
                list(pool.map(upload, [name for name in changed if selection.is_weights(name) == weights]))
    return Pushed(uri, changed, sorted(source.files.keys() - changed), size)


def _is_same(path: Path, blob: Blob | None) -> bool:
    size = path.stat().st_size
    return blob is not None and blob.size == size and has_crc32c(blob, extend_crc32c(0, path, 0, size))


def _upload(file: _Watched, blob: Blob, generation: int) -> None:
    with explained(uri_of(blob), _ROLE):
        try:
            size = file.path.stat().st_size
            blob.upload_from_file(
                file, size=size, if_generation_match=generation, checksum="crc32c", retry=retry()
            )
        except PreconditionFailed as error:
            # A retry meets its own first try, if only the answer to that was lost.
            if not _is_same(file.path, blob.bucket.get_blob(blob.name, retry=retry(), timeout=TIMEOUT)):
                raise StorageError(f"something else wrote {uri_of(blob)} during the push") from error
        except DataCorruption as error:
            raise StorageError(f"{uri_of(blob)} failed its crc32c check; push it again") from error


def _refuse_shadowed(source: FolderSource, existing: Mapping[str, Blob], uri: str) -> None:
    """An old model.safetensors beside new shards would be loaded in their place."""

    def weights(names: Collection[str]) -> set[str]:
        return set(filter(selection.is_weights, selection.choose(names)))

    afterwards = weights(source.files.keys() | existing.keys())
    if hidden := weights(source.files) - afterwards:
        folders = {posixpath.dirname(name) for name in hidden}
        old = sorted(name for name in afterwards - source.files.keys() if posixpath.dirname(name) in folders)
        if old:
            raise UsageError(
                f"{uri} holds {abridge(old)}, which would be loaded in place of the pushed weights. "
                "Choose another place, or delete that with `gcloud storage rm`."
            )
