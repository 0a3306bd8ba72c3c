"""Loading transformers models and tokenizers strictly: what is incomplete is refused."""

import codecs
import copy
import logging
import pickle
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.quantizers import AutoHfQuantizer

from ..errors import MarulaError, ModelError
from ..models.library_defaults import set_library_defaults
from ..models.placement import place, refuse_offloading, weight_bytes
from ..quantization.base import choose_mode, stored_config
from ..storage import FolderSource, selection
from ..storage.progress import abridge
from ..weights.checks import check_source
from ..weights.configs import CONFIG, GENERATION_CONFIG, read_config
from ..weights.sets import weight_sets
from .base import ModelSpec

log = logging.getLogger(__name__)
set_library_defaults()

# The class in transformers that loads each text task's model.
AUTO_CLASSES = {
    "text-generation": "AutoModelForCausalLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "text-classification": "AutoModelForSequenceClassification",
}
# A pretrained base may lack these modules of a classifier. An adapter must then bring them.
HEAD_MODULES = (
    *("classifier", "pre_classifier", "score", "classification_head"),
    *("pooler", "head", "sequence_summary", "logits_proj"),
)
_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
# transformers would apply an adapter that lies beside the weights. Marula applies adapters itself.
_NO_ADAPTER = {"subfolder": CONFIG}
_NAMES_SHOWN = 8
_FEWEST_TOKENS = 16


def load_config(spec: ModelSpec) -> Any:
    return _load_config(spec)[0]


def load_generation_config(folder: Path) -> Any:
    """None if the folder has none."""
    path = folder / GENERATION_CONFIG
    if not (path.exists() or path.is_symlink()):
        return None
    with explained(str(path), [path]):
        return GenerationConfig.from_pretrained(folder)


def load_tokenizer(folder: Path, spec: ModelSpec) -> Any:
    files = [path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]
    with explained(f"the tokenizer in {folder}", [*files, folder / CONFIG]):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=spec.settings.trust_remote_code
            )
            # Some faults in its config show only when it is used.
            tokenizer("a")
        except (OSError, TypeError, ValueError):
            if files:
                raise
            tokenizer = None
    if tokenizer is None or _is_made_up(tokenizer, folder):
        raise ModelError(
            f"{folder} holds no tokenizer. Add its files with tokenizer.save_pretrained(folder)."
        )
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def load_model(auto_class: Any, spec: ModelSpec, may_lack: Collection[str] = (), **options: Any) -> Any:
    """Load the model onto its device, quantized as the settings or the checkpoint say.

    A tensor that the checkpoint lacks, or holds in another shape, is refused, unless it belongs to a module
    named in `may_lack`. Those that were lacking are left in `model.lacking_tensors`, and the name of the
    mode in `model.quantization_mode`.
    """
    files = weight_options(spec.folder)
    if "config" in options:
        config = copy.deepcopy(options.pop("config"))
    else:
        config, options = _load_config(spec, **options)
    mode = choose_mode(spec.settings.quantization, stored_config(config), spec.dtype)
    trust = {"trust_remote_code": spec.settings.trust_remote_code}

    def load(**mode_options: Any) -> Any:
        stored = stored_config(config)
        # transformers would skip the quantization, and read the packed tensors as plain ones.
        if stored and not AutoHfQuantizer.supports_quant_method(stored):
            raise ModelError(f"{spec.folder} is quantized with {mode.name}, which no installed package reads")
        strict = {"ignore_mismatched_sizes": True, "output_loading_info": True, "weights_only": True}
        fixed = strict | trust | {"config": config, "dtype": spec.dtype, "adapter_kwargs": _NO_ADAPTER}
        with _without_load_report():
            model, report = auto_class.from_pretrained(
                spec.folder, **placement | files | options | mode_options | fixed
            )
        refuse_offloading(model)
        model.lacking_tensors = _lacking_tensors(report, spec.folder, may_lack)
        return model

    with explained(f"the {mode.name} model in {spec.folder}" if mode.name else str(spec.folder)):
        # transformers passes over one that it cannot read, and the model then stops at other tokens.
        load_generation_config(spec.folder)
        skeleton = _skeleton(auto_class, config, trust)
        placement = place(weight_bytes(skeleton, mode), spec.device)
        model = mode.load_model(load, config)
    model.quantization_mode = mode.name
    if mode.name:
        # Packed weights are no parameters, and would go uncounted.
        model.num_parameters = skeleton.num_parameters
    return model.eval().requires_grad_(False)


def _is_made_up(tokenizer: Any, folder: Path) -> bool:
    """With no files to read, transformers gives some model types a vocabulary of special tokens alone."""
    if any((folder / name).is_file() for name in (*tokenizer.vocab_files_names.values(), "tokenizer.json")):
        return False
    return len(tokenizer) - len(tokenizer.all_special_ids) < _FEWEST_TOKENS


def _load_config(spec: ModelSpec, **options: Any) -> tuple[Any, dict[str, Any]]:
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
    return config, {name: value for name, value in rest.items() if name in options}


def weight_options(folder: Path) -> dict[str, Any]:
    """Check the weight files, and point transformers at the set that was checked."""
    source = FolderSource(folder)
    check_source(source)
    for weights in weight_sets(source):
        if weights.is_whole_model:
            return {"variant": selection.variant_of(weights.name), "use_safetensors": not weights.pickled}
    raise ModelError(f"{folder} holds no weights of a whole model")


def _skeleton(auto_class: Any, config: Any, trust: dict[str, bool]) -> Any:
    config = copy.deepcopy(config)
    with torch.device("meta"):
        return (
            auto_class.from_config(config, **trust)
            if hasattr(auto_class, "from_config")
            else auto_class(config)
        )


def _lacking_tensors(report: dict[str, Any], folder: Path, may_lack: Collection[str]) -> list[str]:
    def needed(name: str) -> bool:
        return set(name.split(".")).isdisjoint(may_lack)

    mismatched = sorted(report["mismatched_keys"])
    for name, found, expected in mismatched:
        if needed(name):
            raise ModelError(
                f"{name} in {folder} has the shape {[*found]}, but {CONFIG} calls for {[*expected]}"
            )
    if missing := sorted(filter(needed, report["missing_keys"])):
        raise ModelError(f"{folder} lacks these tensors: {abridge(missing, _NAMES_SHOWN)}")
    if unused := sorted(report["unexpected_keys"]):
        log.info("The model does not use these tensors of %s: %s", folder, abridge(unused))
    return sorted([*report["missing_keys"], *(name for name, *_ in mismatched)])


@contextmanager
def _without_load_report() -> Iterator[None]:
    """Marula reports missing tensors itself. Only a failed conversion needs transformers' table."""

    def keep(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in str(record.msg) or "CONVERSION" in str(record.msg)

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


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
