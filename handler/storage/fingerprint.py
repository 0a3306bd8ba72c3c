"""Tells versions of a model apart."""

import hashlib
import json

from .download import extend_crc32c
from .source import FolderSource, Source


def fingerprint(source: Source) -> str:
    """A hash that changes whenever one of the source's files does."""
    contents: object = [source.pinned_uri, dict(source.generations), source.files]
    if isinstance(source, FolderSource):
        # A local file's time says too little: copies keep it, and checkouts change it.
        sizes = source.files.items()
        contents = {name: [size, extend_crc32c(0, source.root / name, 0, size)] for name, size in sizes}
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
