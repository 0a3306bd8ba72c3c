"""Refuses a model whose files are incomplete, before anything loads or packs it."""

import codecs
import posixpath
from pathlib import Path

from ..errors import ModelError
from ..storage import FolderSource, Source
from .configs import CONFIG, GENERATION_CONFIG, PIPELINE_CONFIG, source_config
from .sets import WeightSet, read_headers, weight_sets

# The libraries read these as plain UTF-8, and pass over some of them in silence when that fails.
_READ_BY_LIBRARIES = {
    *(CONFIG, PIPELINE_CONFIG, GENERATION_CONFIG, "scheduler_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_ZIP_START, _ZIP_END = b"PK\x03\x04", b"PK\x05\x06"
_ZIP_END_BYTES = 22


def check_complete(folder: Path) -> None:
    """Raise ModelError, naming a shard or tensor that is missing or cut short. Only headers are read."""
    check_source(FolderSource(folder))


def check_source(source: Source) -> None:
    for weights in check_listing(source):
        if weights.pickled:
            for name in weights.files:
                _check_pickle(source, name)
        else:
            read_headers(source, weights)
    for name in source.files:
        if posixpath.basename(name) in _READ_BY_LIBRARIES and source.read(name, 0, 3).startswith(
            _BYTE_ORDER_MARKS
        ):
            raise ModelError(
                f"{name} in {source.uri} starts with a byte-order mark (BOM), which the model's "
                "libraries misread. Save it as UTF-8 without one."
            )


def check_listing(source: Source) -> list[WeightSet]:
    """The sets of weights, if no shard or component is missing. No weights are read."""
    sets = weight_sets(source)
    source.require_model()
    for part, kind in source_config(source, PIPELINE_CONFIG).items():
        if isinstance(kind, list) and any(kind) and not part.startswith("_"):
            if not any(name.startswith(f"{part}/") for name in source.files):
                raise ModelError(f"{source.uri} lacks the folder {part}, which {PIPELINE_CONFIG} lists")
            if f"{part}/{CONFIG}" in source.files and all(each.folder != part for each in sets):
                raise ModelError(f"{source.uri} lacks the weights of {part}. Copy the model again.")
    return sets


def _check_pickle(source: Source, name: str) -> None:
    """torch.save writes a zip file, whose closing record shows that it is whole."""
    start = source.read(name, 0, 8)
    if start == b"version ":
        raise ModelError(f"{source.uri}: {name} is a Git LFS pointer, not weights. Run: git lfs pull")
    end = source.read(name, max(source.files[name] - _ZIP_END_BYTES, 0))
    if len(end) < _ZIP_END_BYTES or (start.startswith(_ZIP_START) and not end.startswith(_ZIP_END)):
        raise ModelError(f"{source.uri}: {name} is cut short. Copy it again.")
