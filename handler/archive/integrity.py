"""The checks of `marula verify` that run no model."""

import ast
import hashlib
from pathlib import Path

import yaml

from ..errors import ModelError
from ..storage import FolderSource
from ..storage.progress import abridge, progress
from ..storage.shipping import is_read_by_loaders, model_files
from ..storage.source import walk
from ..torchserve.config import ENTRY_FILE, MODEL_CONFIG_FILE, serving_files
from ..weights.configs import parse_config
from ..weights.pieces import Range
from ..weights.sets import read_headers, tensors_of, weight_sets
from .layout import MANIFEST, TORCHSERVE_MANIFEST
from .manifest import Manifest
from .read import check_sizes

_LARGEST_SERVING_FILE = 2**16
_MODEL_KEYS = {"modelName", "modelVersion", "handler", "configFile"}


def check_hashes(folder: Path, manifest: Manifest) -> None:
    """For an unpacked archive. A .mar is hashed while it is unpacked."""
    check_sizes(folder, manifest)
    # Python leaves a cache of the entry file in a folder that TorchServe has served.
    found = {name for name in walk(folder) if not name.startswith(f"__pycache__/{Path(ENTRY_FILE).stem}.")}
    if strangers := sorted(found - {*manifest.files, MANIFEST, TORCHSERVE_MANIFEST}):
        raise ModelError(f"{folder} holds files that were not packed: {abridge(strangers)}")
    with progress(str(folder), manifest.size) as advance:
        for name, listed in manifest.files.items():
            with (folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != listed.sha256:
                    raise ModelError(f"{name} in {folder} does not match its SHA-256; copy or pack it again")
            advance(listed.size)


def check_serving_files(folder: Path, manifest: Manifest) -> None:
    """A stock TorchServe imports from the archive's top level, so nothing but Marula's entry may be there."""
    own = serving_files("any")
    inside = tuple(f"{each}/" for each in manifest.settings.folders)
    known = {*own, manifest.settings.hooks}
    if strangers := [name for name in manifest.files if name not in known and not name.startswith(inside)]:
        raise ModelError(f"it holds files that belong to no model or adapter: {abridge(strangers)}")
    checks = {ENTRY_FILE: _same_code, MODEL_CONFIG_FILE: _only_tuned, TORCHSERVE_MANIFEST: _names_the_entry}
    for name, is_sound in checks.items():
        path = folder / name
        try:
            sound = path.stat().st_size <= _LARGEST_SERVING_FILE and is_sound(path.read_bytes(), own[name])
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError, yaml.YAMLError):
            sound = False
        if not sound:
            raise ModelError(f"{name} is missing or is not what `marula pack` writes; pack the model again")


def _same_code(found: bytes, own: str) -> bool:
    def code(text: bytes | str) -> list[str]:
        """Without comments, and with all strings alike, so that a reworded entry still passes."""
        tree = ast.parse(text)
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                node.value = ""
        return [ast.dump(statement) for statement in tree.body]

    return code(found) == code(own)


def _only_tuned(found: bytes, _: str) -> bool:
    config = yaml.safe_load(found)
    if not (isinstance(config, dict) and config.pop("continuousBatching", None) is True):
        return False
    return all(type(value) is int for value in config.values())


def _names_the_entry(found: bytes, _: str) -> bool:
    match parse_config(found, TORCHSERVE_MANIFEST):
        case {"runtime": "python" | "python3", "model": dict(model)} if model.keys() <= _MODEL_KEYS:
            return (model.get("handler"), model.get("configFile")) == (ENTRY_FILE, MODEL_CONFIG_FILE)
    return False


def differences(packed: FolderSource, source: FolderSource) -> list[str]:
    """The tensors and files that are not the same in both, however each is sharded."""
    packed, source = (each.only(model_files(each)) for each in (packed, source))
    ours, theirs = _contents(packed), _contents(source)
    if any(each.pickled for each in weight_sets(source)):
        ours = {name: content for name, content in ours.items() if content[0] is None}
    different = list(ours.keys() ^ theirs.keys())
    with progress(f"Comparing with {source.uri}", packed.size) as advance:
        for name in sorted(ours.keys() & theirs.keys()):
            (our_form, our_bytes), (their_form, their_bytes) = ours[name], theirs[name]
            pairs = zip(our_bytes.chunks(), their_bytes.chunks(), strict=False)
            if (our_form, our_bytes.size) != (their_form, their_bytes.size) or any(a != b for a, b in pairs):
                different.append(name)
            advance(our_bytes.size)
    return sorted(different)


def _contents(source: FolderSource) -> dict[str, tuple[object, Range]]:
    """The dtype and shape of each tensor, or None for a file, and where its bytes are."""
    sets = weight_sets(source)
    weights = {name for each in sets for name in (each.name, *each.files)}
    contents: dict[str, tuple[object, Range]] = {
        name: (None, Range(source.root / name, 0, size))
        for name, size in source.files.items()
        if name not in weights and is_read_by_loaders(name)
    }
    if not any(each.pickled for each in sets):
        for each in sets:
            for tensor in tensors_of(read_headers(source, each)):
                place = Range(source.root / tensor.file, tensor.offset, tensor.size)
                contents[f"{each.folder}/{tensor.name}".lstrip("/")] = ((tensor.dtype, tensor.shape), place)
    return contents
