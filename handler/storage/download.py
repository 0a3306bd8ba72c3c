"""Downloads objects in parallel slices, which survive a kill, and checks each file as it is on disk."""

import base64
import gzip
import hashlib
import os
import shutil
import threading
import zlib
from collections.abc import Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from google.api_core.exceptions import RetryError
from google.cloud.storage import Blob

from ..errors import StorageError
from .bucket import STREAMS, explained, open_stream, retry, uri_of, with_checksum
from .fingerprint import extend_crc32c
from .progress import Advance, progress
from .publish import require_free
from .source import keep_only

MIN_SLICE = 1 << 20
MAX_SLICE = 64 << 20
CHUNK = 512 << 10
# Holds an empty file for each finished slice, and gzipped objects until they are unpacked.
_WORK = ".marula-download"


@dataclass
class _Slice:
    blob: Blob
    path: Path
    start: int
    stop: int
    marker: Path
    written: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start


def is_gzipped(blob: Blob) -> bool:
    return blob.content_encoding == "gzip"


def has_crc32c(blob: Blob, crc: int) -> bool:
    return blob.crc32c == base64.b64encode(crc.to_bytes(4, "big")).decode()


def download(objects: Mapping[str, Blob], folder: Path, uri: str) -> None:
    """Make `folder` hold `objects` under their names, keeping the slices that an earlier call finished."""
    with ThreadPoolExecutor(STREAMS, "marula-download") as pool:
        list(pool.map(with_checksum, objects.values()))
    total = sum(blob.size for blob in objects.values())
    # A few slices for each stream keep all of them busy to the end. More would only add requests.
    step = min(max(-(-total // (4 * STREAMS)), MIN_SLICE), MAX_SLICE)
    files = {name: _slices(name, blob, folder, step) for name, blob in objects.items()}
    slices = [each for file in files.values() for each in file]
    done = [each for each in slices if each.marker.exists() and each.path.exists()]
    keep_only(folder, {str(path.relative_to(folder)) for each in done for path in (each.marker, each.path)})
    require_free(folder, total - sum(each.size for each in done), uri)
    (folder / _WORK).mkdir(exist_ok=True)
    with progress(uri, total) as advance:
        # A second pass fetches the files whose checksum failed.
        damaged = _transfer(_transfer(files, advance), lambda size: None)
    if damaged:
        raise StorageError(
            f"{uri_of(objects[min(damaged)])} failed its crc32c check twice. "
            "Check the network and the disk, or upload it again."
        )
    for name, blob in objects.items():
        if is_gzipped(blob):
            _unpack(files[name][0], folder / name)
    shutil.rmtree(folder / _WORK)


def _slices(name: str, blob: Blob, folder: Path, step: int) -> list[_Slice]:
    identity = f"{name}\n{uri_of(blob)}\n{blob.generation}\n{blob.crc32c}"
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    path = folder / name
    if is_gzipped(blob):
        path, step = folder / _WORK / key, max(step, blob.size)
    bounds = [(start, min(start + step, blob.size)) for start in range(0, blob.size or 1, step)]
    return [_Slice(blob, path, *bound, folder / _WORK / f"{key}-{bound[0]}-{bound[1]}") for bound in bounds]


def _transfer(files: Mapping[str, list[_Slice]], advance: Advance) -> dict[str, list[_Slice]]:
    """Fetch the files, and return those that arrived damaged. Checking trails the download."""
    failures: list[BaseException] = []
    stop = threading.Event()

    def fetch(part: _Slice) -> None:
        try:
            _fetch(part, advance, stop)
        except BaseException as error:
            failures.append(error)
            stop.set()
            raise

    damaged = {}
    pool = ThreadPoolExecutor(STREAMS, "marula-download")
    try:
        futures = {name: [pool.submit(fetch, part) for part in parts] for name, parts in files.items()}
        for name, parts in files.items():
            crc = 0
            for part, future in zip(parts, futures[name], strict=True):
                if future.exception():
                    raise failures[0]
                crc = extend_crc32c(crc, part.path, part.start, part.stop)
            if not has_crc32c(parts[0].blob, crc):
                damaged[name] = parts
                for part in parts:
                    part.marker.unlink()
                    part.written = 0
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    return damaged


def _fetch(part: _Slice, advance: Advance, stop: threading.Event) -> None:
    if part.marker.exists():
        advance(part.size)
        return
    part.path.parent.mkdir(parents=True, exist_ok=True)
    with open(os.open(part.path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:

        def attempt() -> None:
            if stop.is_set():
                raise CancelledError
            if is_gzipped(part.blob):
                # Such an object is served only whole.
                advance(-part.written)
                part.written = 0
            file.seek(part.start + part.written)
            with open_stream(part.blob, part.start + part.written, part.stop) as stream:
                while chunk := stream.read(min(CHUNK, part.size - part.written), decode_content=False):
                    if stop.is_set():
                        raise CancelledError
                    part.written += file.write(chunk)
                    advance(len(chunk))
            if part.written < part.size:
                raise ConnectionError("the stream ended early")

        with explained(uri_of(part.blob)):
            while (before := part.written) < part.size:
                try:
                    retry()(attempt)()
                except RetryError:
                    # The time limit is on standing still, not on a slow link.
                    if part.written <= before:
                        raise
    part.marker.touch()


def _unpack(part: _Slice, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with gzip.open(part.path) as packed, target.open("wb") as file:
            shutil.copyfileobj(packed, file, CHUNK)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise StorageError(
            f"{uri_of(part.blob)} has Content-Encoding gzip but is no gzip data; upload it again"
        ) from error
