"""Which of a folder's files make one model: one set of weights, with its config and tokenizer.

This is what is fetched. `shipping` narrows it to what may leave the machine.

Names are relative, with forward slashes. Nothing here touches a disk or the network.
"""

import functools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from ..errors import ModelError

Reader = Callable[[str], bytes]

WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
PIPELINE_CONFIG = "model_index.json"
MODEL_CONFIGS = ("config.json", "adapter_config.json", PIPELINE_CONFIG)

# What the Trainer, accelerate, FSDP and DeepSpeed save so that training can resume.
TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|sampler|rng_state|random_states|dl_state_dict)(_\d+)?\.(pt|pth|bin|pkl)"
    r"|rank\d+-of-\d+-optimizer\.pt|optimizer\.pt_\d+(_\d+)*|training_state.*\.pt"
    r"|.*_(optim|model)_states\.pt"
)
_TRAINING_RECORD = re.compile(
    r"training_args\.\w+|trainer_state\.json|zero_to_fp32\.py|pytorch_model_fsdp.*|openvino_.*|ggml-.*"
)
_SECRET_OR_DATA = re.compile(
    r"((hf|hub|api|access|auth)[._-]?)?(token|key)s?\.(txt|json|ya?ml)(?<!^tokens\.txt)"
    r"|(.*[._-])?(secret|credential|service[._-]?account)s?([._-].*)?\.(txt|json|ya?ml|py|md)"
    r"|(train|test|eval|dev|val|valid|validation|data|dataset)([._-].*)?\.(txt|json)",
    re.IGNORECASE,
)
_FOREIGN_FOLDER = re.compile(
    r"\..*|__pycache__|__MACOSX|(tmp-)?checkpoint-\d+|samples_\d+|global_step\d+|last-checkpoint|checkpoints"
    r"|data|datasets?|runs|logs|wandb|mlruns|venv|node_modules|original|onnx|openvino|coreml"
)
# Anything else, such as a data set, an image or another runtime's copy, is no part of the model.
_COMPANION = re.compile(
    r".*\.(json|txt|model|jinja|py|md|ya?ml|tiktoken|spm|bpe|codes|vocab|tokenizer)"
    r"|(tokenizer|vocab|merges|(model[-_])?licen[cs]e|notice|copying|readme).*",
    re.IGNORECASE,
)
_STANDARD = re.compile(
    r"(?P<stem>(diffusion_)?(pytorch_)?model|adapter_model|pytorch_lora_weights)"
    r"(\.(?P<early>\w+))??(-(?P<shard>\d+)-of-(?P<count>\d+))?(\.(?P<late>\w+))??"
    r"\.(?P<format>safetensors|bin)(?P<index>\.index(\.(?P<last>\w+))?\.json)?"
)
_ADAPTER_STEMS = ("adapter_model", "pytorch_lora_weights")
# sentence-transformers saves each module that modules.json lists in a folder such as 2_Dense.
_MODULE_FOLDER = re.compile(r"(\w+_)?\d+_[A-Z]\w*(/.*)?")


def is_weights(name: str) -> bool:
    base = posixpath.basename(name)
    return base.endswith(WEIGHT_SUFFIXES) and not _is_private(base)


def is_index(name: str) -> bool:
    return ".index." in posixpath.basename(name) and name.endswith(".json")


def is_adapter(name: str) -> bool:
    """Whether it is an adapter's weights, under a name that the libraries save."""
    return posixpath.basename(name).startswith(_ADAPTER_STEMS)


def is_model_folder(name: str) -> bool:
    """Whether a sub-folder of this name may hold part of a model."""
    return not _FOREIGN_FOLDER.fullmatch(name)


def is_standard(name: str) -> bool:
    """Whether it is a weights file, shard or index under a name that the libraries save."""
    return bool(_STANDARD.fullmatch(posixpath.basename(name)))


def variant_of(name: str) -> str | None:
    """`fp16` for `model.fp16.safetensors`. Libraries load such a file only when told its variant."""
    match = _STANDARD.fullmatch(posixpath.basename(name))
    return (match["early"] or match["late"] or match["last"]) if match else None


def choose(names: Iterable[str], read: Reader | None = None) -> list[str]:
    """The names that make the model, sorted. The weights are those that transformers would load.

    `read` gives a file's bytes. It is asked only for an index, and only where names leave a doubt.
    """
    chosen: list[str] = []
    weights: dict[str, list[str]] = defaultdict(list)
    for name in names:
        *folders, base = name.split("/")
        if _is_private(base) or not all(map(is_model_folder, folders)):
            continue
        if base.endswith(WEIGHT_SUFFIXES) or is_index(base):
            weights["/".join(folders)].append(base)
        elif _COMPANION.fullmatch(base):
            chosen.append(name)
    if PIPELINE_CONFIG in chosen:
        # Beside a pipeline's component folders lie single-file copies of it.
        weights.pop("", None)
    elif any(_STANDARD.fullmatch(base) for base in weights.get("", ())):
        modules = filter(_MODULE_FOLDER.fullmatch, weights) if "modules.json" in chosen else ()
        weights = {folder: weights[folder] for folder in ("", *modules)}
    for folder, bases in weights.items():
        chosen += [posixpath.join(folder, base) for base in _one_set(folder, bases, read)]
    return sorted(chosen)


def indexed_files(name: str, index: bytes) -> set[str]:
    """The shards that an index names."""
    try:
        shards = set(json.loads(index)["weight_map"].values())
        if all(isinstance(shard, str) for shard in shards):
            return shards
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        pass
    raise ModelError(f"{name} is not an index of weights; save or upload the model again")


# The checkpoints of a run repeat the same few names.
@functools.lru_cache(maxsize=256)
def _is_private(base: str) -> bool:
    patterns = (TRAINING_STATE, _TRAINING_RECORD, _SECRET_OR_DATA)
    return base.startswith(".") or any(pattern.fullmatch(base) for pattern in patterns)


def _one_set(folder: str, bases: Collection[str], read: Reader | None) -> list[str]:
    """A folder's best set of model weights and its best set of adapter weights."""
    families: dict[bool, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(_STANDARD.fullmatch, bases)):
        families[match["stem"] in _ADAPTER_STEMS].append(match)
    if not families:
        # Files that their author named, such as a kohya LoRA.
        return [base for base in bases if ".safetensors" in base] or list(bases)
    return [base for family in families.values() for base in _best_set(folder, family, bases, read)]


def _best_set(
    folder: str, family: list[re.Match[str]], bases: Collection[str], read: Reader | None
) -> list[str]:
    def rank(match: re.Match[str]) -> tuple:
        variant = variant_of(match.string) or ""
        split = bool(match["index"] or match["shard"])
        return bool(variant), match["format"] == "bin", variant != "fp16", variant, match["stem"], split

    best = min(map(rank, family))
    members = [match for match in family if rank(match) == best]
    names = [match.string for match in members]
    index = next((match for match in members if match["index"]), None)
    if index is None or read is None:
        return names
    counts = {int(match["count"]) for match in members if match["count"]}
    strangers = [base for base in bases if base.endswith(index["format"]) and not _STANDARD.fullmatch(base)]
    if counts == {len(members) - 1} and not strangers:
        return names
    path = posixpath.join(folder, index.string)
    return [index.string, *indexed_files(path, read(path)).intersection(bases)]
