"""Reads a diffusion LoRA in diffusers', kohya's or PEFT's layout into one form, with its scale folded in."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from diffusers.utils import state_dict_utils as spellings
from safetensors import SafetensorError, safe_open

from ...adapters.config import AdapterConfig, parse_adapter_config, read_adapter_config
from ...adapters.tensors import PEFT_PREFIX, Tensors, some, sort_tensors
from ...errors import ModelError
from ...weights.configs import ADAPTER_CONFIG, Config, parse_config

_DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
_PEFT_FILE = "adapter_model.safetensors"
_TEXT_SPELLINGS = spellings.DIFFUSERS_OLD_TO_PEFT | spellings.DIFFUSERS_TO_PEFT


def read_lora(path: Path, pipeline: Any, denoiser: str) -> dict[str, Tensors]:
    """Each layer's "a", "b", and perhaps "bias" and "magnitude", by a name such as `unet.conv_in`."""
    if (path / ADAPTER_CONFIG).is_file():
        return _read_peft(path, denoiser)
    if parts := sorted(config.parent for config in path.glob(f"*/{ADAPTER_CONFIG}")):
        return {name: layer for part in parts for name, layer in _read_peft(part, part.name).items()}
    return _read_single_file(path if path.is_file() else _only_file(path), pipeline, denoiser)


def _only_file(folder: Path) -> Path:
    if (folder / _DIFFUSERS_FILE).is_file():
        return folder / _DIFFUSERS_FILE
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() == ".safetensors")
    if not files:
        raise ModelError(f"{folder} holds no .safetensors file; a pickled LoRA must be converted first")
    if len(files) > 1:
        names = some(path.name for path in files)
        raise ModelError(f"{folder} holds several LoRA files ({names}); keep one in a folder of its own")
    return files[0]


def _read_file(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        # Not mapped, so that writing to the file can neither change an adapter nor kill the process.
        with safe_open(path, "pt", backend="pread") as file:
            tensors = {key: each.to(torch.float32) for key, each in file.get_tensors().items()}
            return tensors, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{path} cannot be read as safetensors: {error}") from None


def _read_peft(folder: Path, component: str) -> dict[str, Tensors]:
    return _layers(folder, component, _read_file(folder / _PEFT_FILE)[0], read_adapter_config(folder))


def _read_single_file(path: Path, pipeline: Any, denoiser: str) -> dict[str, Tensors]:
    tensors, metadata = _read_file(path)
    if any("dora_scale" in key for key in tensors):
        raise ModelError(f"{path} is a DoRA in kohya's layout, which diffusers cannot apply; use PEFT's")
    _fold_alphas(tensors)
    components: dict[str, Tensors] = defaultdict(dict)
    for key, tensor in _with_diffusers_names(tensors, pipeline, path).items():
        component, _, name = key.partition(".")
        is_text = component.startswith("text_encoder")
        # A denoiser that is saved on its own puts no component before its keys or its options.
        if not is_text and component not in pipeline.components:
            component, name = denoiser, key
        spelling = _TEXT_SPELLINGS if is_text else spellings.UNET_TO_DIFFUSERS
        components[component] |= spellings.convert_state_dict({name: tensor}, spelling)
    options: dict[str, Config] = defaultdict(lambda: {"peft_type": "LORA"})
    for key, value in parse_config(metadata.get("lora_adapter_metadata", "{}").encode(), path).items():
        component, _, option = key.rpartition(".")
        options[component or denoiser][option] = value
    configs = {component: parse_adapter_config(each, path) for component, each in options.items()}
    return {
        name: layer
        for component, each in components.items()
        for name, layer in _layers(path, component, each, configs.get(component)).items()
    }


def _fold_alphas(tensors: Tensors) -> None:
    """diffusers would give attention layers the commonest alpha, not their own, so it gets none to apply."""
    for key in [key for key in tensors if key.endswith(".alpha") and tensors[key].numel() == 1]:
        for kind in ("lora_up.weight", "lora_B.weight"):
            up = tensors.get(key.removesuffix("alpha") + kind)
            if up is not None and up.ndim > 1 and up.numel():
                up *= tensors[key].item() / up.shape[1]
                tensors[key] = torch.tensor(float(up.shape[1]))


def _with_diffusers_names(tensors: Tensors, pipeline: Any, path: Path) -> Tensors:
    converted = {key.removeprefix(PEFT_PREFIX): tensor for key, tensor in tensors.items()}
    if hasattr(pipeline, "lora_state_dict"):
        options = {"unet_config": pipeline.unet.config} if hasattr(pipeline, "unet") else {}
        try:
            answer = pipeline.lora_state_dict(converted if options else dict(tensors), **options)
        except Exception as error:
            reason = " ".join(str(error).split())[:300]
            raise ModelError(f"{path} is no LoRA for a {type(pipeline).__name__}: {reason}") from None
        converted = answer[0] if isinstance(answer, tuple) else answer
    converted = {key: tensor for key, tensor in converted.items() if not key.endswith(".alpha")}
    # Some of diffusers' converters drop what they do not know, with only a log line.
    given = sum(tensor.numel() for key, tensor in tensors.items() if not key.endswith(".alpha"))
    if sum(map(torch.numel, converted.values())) < given:
        raise ModelError(f"diffusers can apply only a part of {path} to a {type(pipeline).__name__}")
    return converted


def _layers(path: Path, component: str, tensors: Tensors, config: AdapterConfig | None) -> dict[str, Tensors]:
    """A component's layers, scaled as its PEFT options say. Without any, the scale is 1."""
    if config:
        config.check_supported(path)
        if reason := config.reason_to_merge:
            raise ModelError(f"the adapter in {path} uses {reason}, which text-to-image does not support")
    saved = sort_tensors(tensors, parse_adapter_config({"peft_type": "LORA"}, path))
    if others := [*saved.base, *saved.copies, *saved.token_rows]:
        raise ModelError(f"the adapter in {path} has tensors that are no LoRA of this model: {some(others)}")
    for name, layer in saved.lora.items():
        if config and "a" in layer and layer["a"].shape[:1] != (config.rank(name),):
            raise ModelError(f"the adapter in {path} lacks the rank that its config gives for {name}")
        for kind in layer.keys() & {"b", "bias"}:
            layer[kind] *= config.scaling(name) if config else 1
    return {f"{component}.{name}": layer for name, layer in saved.lora.items()}
