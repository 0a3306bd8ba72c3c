"""Uploads a file or a folder to a bucket."""

import io
import posixpath
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

from google.api_core.exceptions import NotFound, PreconditionFailed
from google.cloud.storage import Blob
from google.cloud.storage.exceptions import DataCorruption

from ..errors import StorageError, UsageError
from . import selection
from .bucket import TIMEOUT, explained, list_folder, locate, retry, uri_of, with_checksum
from .download import has_crc32c
from .fingerprint import extend_crc32c
from .progress import Advance, abridge, progress
from .replacing import UNFINISHED, model_folders, stale_files
from .secrets import refuse_secrets
from .shipping import shippable
from .source import FolderSource, check_names

PARALLEL_FILES = 8
# Each upload holds one chunk in memory.
CHUNK = 16 << 20
WRITER_ROLE = "roles/storage.objectUser"


@dataclass(frozen=True)
class Pushed:
    uri: str
    uploaded: list[str]
    unchanged: list[str]
    size: int
    deleted: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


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


def push(path: Path, uri: str, force: bool = False, include: Sequence[str] = ()) -> Pushed:
    """Copy a folder's models to under `uri`, or a file to `uri` (into it, if it ends in a slash)."""
    if not path.exists():
        raise UsageError(f"{path} does not exist")
    found = FolderSource(path)
    source = shippable({uri: found}, include)[uri]
    if not model_folders(source.files):
        source = source.only({*source.files, *(name for name in found.skipped if name.endswith(".mar"))})
    if not source.files:
        raise UsageError(f"{path} holds no model or archive; name the files to push with --include")
    refuse_secrets(source)
    return upload_folder(source, uri, force) if path.is_dir() else upload_file(path, uri, force)


def find_object(uri: str) -> Blob | None:
    bucket, place = locate(uri)
    with explained(uri, WRITER_ROLE):
        return bucket.get_blob(place, retry=retry(), timeout=TIMEOUT)


def upload_file(path: Path, uri: str, force: bool) -> Pushed:
    source, (bucket, place) = FolderSource(path), locate(uri)
    place += path.name if not place or place.endswith("/") else ""
    uri = f"gs://{bucket.name}/{place}"
    existing = {path.name: blob} if (blob := find_object(uri)) else {}
    changed = _changed(source, existing, force)
    _upload_all(source, {name: bucket.blob(place) for name in changed}, existing, uri)
    return Pushed(uri, changed, sorted(source.files.keys() - changed), source.only(changed).size)


def upload_folder(source: FolderSource, uri: str, force: bool) -> Pushed:
    """Objects that are already the same are left, so a second run goes on from where the first broke off.

    Only with `force` is an object replaced, or a file of the old model deleted that the new one lacks.
    """
    check_names(source.files, source.uri)
    bucket, place = locate(uri)
    prefix = f"{place.rstrip('/')}/".lstrip("/")
    with explained(uri, WRITER_ROLE):
        existing = list_folder(bucket, prefix)
    changed, stale = _changed(source, existing, force), stale_files(source.files, existing, uri)
    if stale and not force:
        raise UsageError(
            f"{uri} holds {abridge(stale)}, which would be read as part of the pushed model. "
            "Choose another place, or delete that with --force."
        )
    markers = [posixpath.join(folder, UNFINISHED) for folder in sorted(model_folders(source.files))]
    with explained(uri, WRITER_ROLE):
        if stale or not existing.keys().isdisjoint(changed):
            for name in markers:
                existing[name] = bucket.blob(prefix + name)
                existing[name].upload_from_string(b"", retry=retry())
        _upload_all(source, {name: bucket.blob(prefix + name) for name in changed}, existing, uri)
        for name in filter(existing.__contains__, (*stale, *markers)):
            with suppress(NotFound):
                # Naming no generation leaves the old one to a bucket with versioning.
                bucket.delete_blob(
                    prefix + name, if_generation_match=existing[name].generation, retry=retry()
                )
    unchanged = sorted(source.files.keys() - changed)
    return Pushed(uri, changed, unchanged, source.only(changed).size, stale, source.skipped)


def _changed(source: FolderSource, existing: Mapping[str, Blob], force: bool) -> list[str]:
    with ThreadPoolExecutor(PARALLEL_FILES, "marula-push") as pool:
        same = pool.map(lambda name: _is_same(source.root / name, existing.get(name)), source.files)
        changed = [name for name, is_same in zip(source.files, same, strict=True) if not is_same]
    if not force and (clashes := [uri_of(existing[name]) for name in changed if name in existing]):
        raise UsageError(
            f"there is other content at {abridge(clashes)}. Choose another place, or replace it with --force."
        )
    return changed


def _upload_all(
    source: FolderSource, targets: Mapping[str, Blob], existing: Mapping[str, Blob], uri: str
) -> None:
    def upload(name: str) -> None:
        targets[name].chunk_size = CHUNK
        with _Watched(source.root / name, advance, cancelled) as file:
            # Zero means that there must be no such object: a rival's upload is never overwritten unseen.
            _upload(file, targets[name], existing[name].generation if name in existing else 0)

    cancelled = threading.Event()
    with ThreadPoolExecutor(PARALLEL_FILES, "marula-push") as pool, ExitStack() as ending:
        ending.callback(cancelled.set)
        with progress(uri, source.only(targets).size) as advance:
            # Weights go last: a model without all of them is refused, so half a push is never served.
            for weights in (False, True):
                list(pool.map(upload, [name for name in targets if selection.is_weights(name) == weights]))


def _is_same(path: Path, blob: Blob | None) -> bool:
    size = path.stat().st_size
    return (
        blob is not None
        and blob.size == size
        and has_crc32c(with_checksum(blob), extend_crc32c(0, path, 0, size))
    )


def _upload(file: _Watched, blob: Blob, generation: int) -> None:
    with explained(uri_of(blob), WRITER_ROLE):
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
