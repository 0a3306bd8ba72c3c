"""An adapter's saved tensors, sorted by what each is for."""

import pickle
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from ..errors import ModelError
from ..storage.progress import abridge
from ..weights.formats import COMPILED_PREFIX
from .config import AdapterConfig

Tensors = dict[str, torch.Tensor]

PEFT_PREFIX = "base_model.model."
_PARTS = {
    "lora_A.weight": "a",
    "lora_B.weight": "b",
    "lora_B.bias": "bias",
    "lora_embedding_A": "a",
    "lora_embedding_B": "b",
    "lora_magnitude_vector": "magnitude",
    "lora_magnitude_vector.weight": "magnitude",
}
_LORA_KEY = re.compile(rf"(.+)\.({'|'.join(map(re.escape, _PARTS))})")
_TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
# Used only by PEFT's training: the rows that trainable tokens started from, and VeLoRA's projection.
_TRAINING_STATE = re.compile(r"\.(trainable_tokens_original|lora_velora_embed)\b")
# The attributes under which PEFT's wrappers keep the base's module, and the adapter's copy of it.
_BASE_WRAPPERS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_COPY_WRAPPER = re.compile(r"\.modules_to_save(\.default)?(?=\.)")


@dataclass
class SavedTensors:
    # By module: "a", "b", and with some options "bias" or "magnitude".
    lora: dict[str, Tensors] = field(default_factory=lambda: defaultdict(dict))
    # By module: the rows of `trainable_token_indices`.
    token_rows: Tensors = field(default_factory=dict)
    # By tensor name: the adapter's own copies, from `modules_to_save`.
    copies: Tensors = field(default_factory=dict)
    # By tensor name: values that PEFT writes into the base's tensors, and so into those tied to them.
    base: Tensors = field(default_factory=dict)


def some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    return abridge(list(names), most=4)


def read_tensors(folder: Path) -> Tensors:
    paths = (folder / "adapter_model.safetensors", folder / "adapter_model.bin")
    path = next((each for each in paths if each.is_file()), None)
    if path is None:
        raise ModelError(f"{folder} has neither {paths[0].name} nor {paths[1].name}")
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, map_location="cpu", weights_only=True)
        else:
            # Not mapped: reading a mapped file that someone cuts short would kill the process.
            tensors = load_file(path, backend="pread")
    except pickle.UnpicklingError:
        raise ModelError(f"{path} is damaged, or holds objects other than tensors") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, ValueError, LookupError) as error:
        raise ModelError(f"{path} is damaged or cut short: {error}") from None
    if not (isinstance(tensors, dict) and tensors and all(map(torch.is_tensor, tensors.values()))):
        raise ModelError(f"{path} holds no named tensors; save the adapter again")
    if broken := [key for key, tensor in tensors.items() if not tensor.float().isfinite().all()]:
        raise ModelError(f"{path} holds NaN or infinity in {some(broken)}; its training diverged")
    return {key.replace(COMPILED_PREFIX, ""): tensor for key, tensor in tensors.items()}


def sort_tensors(tensors: Tensors, config: AdapterConfig, rename: Callable[[str], str] = str) -> SavedTensors:
    """`rename` gives the model's name for one of its tensors."""

    def module(name: str) -> str:
        return rename(f"{name}.weight").removesuffix(".weight")

    saved = SavedTensors()
    for key, tensor in tensors.items():
        key = key.removeprefix(PEFT_PREFIX)
        if _TRAINING_STATE.search(key):
            continue
        if lora := _LORA_KEY.fullmatch(key):
            saved.lora[module(lora[1])][_PARTS[lora[2]]] = tensor
        elif _TOKEN_ROWS in key:
            saved.token_rows[module(key.partition(_TOKEN_ROWS)[0])] = tensor
        elif _BASE_WRAPPERS.search(key):
            saved.base[rename(_BASE_WRAPPERS.sub("", key))] = tensor
        elif _COPY_WRAPPER.search(key) or config.saves(key):
            saved.copies[rename(_COPY_WRAPPER.sub("", key))] = tensor
        else:
            saved.base[rename(key)] = tensor
    return saved
