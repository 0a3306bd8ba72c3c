"""Finds a credential that was pasted into a file that is about to be shipped."""

import itertools
import re
from collections.abc import Iterator

from ..errors import ModelError
from . import selection
from .source import Source

# A Hugging Face token, a Google access token, or a private key such as a service account's.
# They are separate patterns because `re` is many times faster with one that starts with a literal.
_SECRETS = (
    re.compile(rb"hf_[A-Za-z]{34}\b"),
    re.compile(rb"ya29\.[\w-]{50}"),
    re.compile(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\\+[nr]|\s)+[\w+/]{32}"),
)
_CHUNK = 2**24
# Chunks overlap by more than any match is long.
_OVERLAP = 1024


def holds_secret(text: bytes) -> bool:
    return any(secret.search(text) for secret in _SECRETS)


def refuse_secrets(source: Source) -> None:
    for name in source.files:
        if any(map(holds_secret, _texts(source, name))):
            place = f"the header of {name}" if name.endswith(".safetensors") else name
            raise ModelError(f"{place} in {source.uri} holds an access token or a private key; take it out")


def _texts(source: Source, name: str) -> Iterator[bytes]:
    """All of a file that is not tensors. An archive was searched when it was packed."""
    if name.endswith(".safetensors"):
        stop = min(8 + int.from_bytes(source.read(name, 0, 8), "little"), source.files[name])
        yield from (source.read(name, at, min(_CHUNK + _OVERLAP, stop - at)) for at in range(0, stop, _CHUNK))
    elif not (name.endswith(".mar") or (selection.is_weights(name) and name not in source.included)):
        for start in itertools.count(0, _CHUNK):
            yield (chunk := source.read(name, start, _CHUNK + _OVERLAP))
            if len(chunk) < _CHUNK + _OVERLAP:
                return
