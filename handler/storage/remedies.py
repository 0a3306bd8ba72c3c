"""Why a place holds no model that Marula reads, and the way out. Only file names are looked at."""

import json
import posixpath
import re
from contextlib import suppress
from typing import TYPE_CHECKING

from ..errors import MarulaError
from . import selection
from .progress import abridge

if TYPE_CHECKING:
    from .source import Source

_FOLDERS_SHOWN = 8
# Other programs' formats, by the name of a file at the top level.
_OTHER_FORMATS = {
    r".*\.gguf": (
        "is in llama.cpp's GGUF format. Give the safetensors model that it was made from, and use "
        "--quantization to make that smaller"
    ),
    r"(\d+_)?adapters\.(safetensors|npz)": (
        "is an MLX adapter. Merge it into its base with `mlx_lm.fuse --dequantize`, and give that folder"
    ),
    r"consolidated([.-].*)?\.(safetensors|pth)": (
        "is in Mistral's or Meta's own format, which lays out the attention weights otherwise. Give the "
        "model's Hugging Face copy (model.safetensors), or convert it with the model's script in "
        "transformers, such as convert_mistral_weights_to_hf.py"
    ),
}


def other_format(source: "Source") -> str | None:
    """The refusal of a place whose weights are only in another program's format."""
    if any(selection.is_standard(name) and "/" not in name for name in source.files):
        return None
    for pattern, remedy in _OTHER_FORMATS.items():
        for name in (*source.files, *source.skipped):
            if "/" not in name and re.fullmatch(pattern, name, re.IGNORECASE):
                return f"{name} in {source.uri} {remedy}."
    return None


def folders_inside(source: "Source") -> str | None:
    """The remedy for a place whose checkpoints, models or adapters lie further down."""
    names = [name for name in (*source.files, *source.skipped) if "/" in name]
    steps = {match[1]: int(match[2]) for name in names if (match := re.match(r"(checkpoint-(\d+))/", name))}
    others = {
        posixpath.dirname(name)
        for name in names
        if selection.is_weights(name) and name.partition("/")[0] not in steps
    }
    folders = [*sorted(others), *sorted(steps, key=steps.__getitem__, reverse=True)]
    if not folders:
        return None
    choice = f"such as {folders[0]!r}"
    if not others:
        best = _best_checkpoint(source, folders[0])
        choice = f"such as the best, {best!r}" if best in steps else f"such as the newest, {folders[0]!r}"
    return f"Name one of the folders inside it ({abridge(folders, _FOLDERS_SHOWN)}), {choice}."


def _best_checkpoint(source: "Source", newest: str) -> str | None:
    """The Trainer notes it, if it was told which metric to watch."""
    with suppress(MarulaError, ValueError, LookupError, TypeError):
        path = json.loads(source.read(f"{newest}/trainer_state.json"))["best_model_checkpoint"]
        return str(path).replace("\\", "/").rstrip("/").rpartition("/")[2]
    return None
