"""Reading a model's configs through transformers, with errors that name the file and the cause."""

import codecs
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig

from ..errors import MarulaError, ModelError
from ..quantization.base import add_side_file
from ..storage import FolderSource, selection
from ..weights.checks import check_source
from ..weights.configs import CONFIG, GENERATION_CONFIG, read_config
from ..weights.sets import weight_sets
from .library_defaults import set_library_defaults
from .spec import ModelSpec

set_library_defaults()


def load_config(spec: ModelSpec) -> Any:
    return config_and_options(spec)[0]


def config_and_options(spec: ModelSpec, **options: Any) -> tuple[Any, dict[str, Any]]:
    """The config with the options that are its own, and the other options."""
    path = spec.folder / CONFIG
    if not path.is_file():
        raise ModelError(f"{spec.folder} has no {CONFIG}")
    with explained(str(path), [path]):
        config, rest = AutoConfig.from_pretrained(
            spec.folder,
            trust_remote_code=spec.settings.trust_remote_code,
            return_unused_kwargs=True,
            **options,
        )
    add_side_file(config, spec.folder)
    return config, {name: value for name, value in rest.items() if name in options}


def load_generation_config(folder: Path) -> Any:
    """None if the folder has none."""
    path = folder / GENERATION_CONFIG
    if not (path.exists() or path.is_symlink()):
        return None
    with explained(str(path), [path]):
        return GenerationConfig.from_pretrained(folder)


def weight_options(folder: Path) -> dict[str, Any]:
    """Check the weight files, and point transformers at the set that was checked."""
    set_library_defaults()
    source = FolderSource(folder)
    check_source(source)
    for weights in weight_sets(source):
        if weights.is_whole_model:
            return {"variant": selection.variant_of(weights.name), "use_safetensors": not weights.pickled}
    raise ModelError(f"{folder} holds no weights of a whole model")


@contextmanager
def explained(subject: str, json_files: Iterable[Path] = ()) -> Iterator[None]:
    """Turn whatever the libraries raise into a ModelError. `json_files` are searched for the cause."""
    try:
        yield
    except MarulaError:
        raise
    except Exception as error:
        for path in filter(Path.is_file, json_files):
            read_config(path)
            if path.read_bytes().startswith((codecs.BOM_UTF8, codecs.BOM_UTF16)):
                raise ModelError(f"{path} starts with a byte-order mark. Save it as plain UTF-8.") from error
        raise ModelError(f"{subject} cannot be loaded: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    if "trust_remote_code=True" in str(error):
        return (
            "it needs the Python code that comes with it. If you trust that code, set TRUST_REMOTE_CODE=true."
        )
    if isinstance(error, pickle.UnpicklingError):
        return "a .bin file holds more than tensors, and is not unpickled. Save the model as safetensors."
    if isinstance(error, KeyError):
        return f"the name {error} is missing or unknown"
    if str(error).startswith("Unrecognized configuration class"):
        return f"{str(error).splitlines()[0]} Set the task that the model was made for."
    return " ".join(str(error).split())[:400] or type(error).__name__
