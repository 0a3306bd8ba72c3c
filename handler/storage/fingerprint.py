"""Tells versions of a file or a model apart."""

import hashlib
import json
import os
from pathlib import Path

import google_crc32c

from .source import FolderSource, Source

_CHUNK = 2 << 20


def extend_crc32c(crc: int, path: Path, start: int, stop: int) -> int:
    with path.open("rb", buffering=0) as file:
        for offset in range(start, stop, _CHUNK):
            crc = google_crc32c.extend(crc, os.pread(file.fileno(), min(_CHUNK, stop - offset), offset))
    return crc


def fingerprint(source: Source) -> str:
    """A hash that changes whenever one of the source's files does."""
    contents: object = [source.pinned_uri, dict(source.generations), source.files]
    if isinstance(source, FolderSource):
        # A local file's time says too little: copies keep it, and checkouts change it.
        sizes = source.files.items()
        contents = {name: [size, extend_crc32c(0, source.root / name, 0, size)] for name, size in sizes}
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
