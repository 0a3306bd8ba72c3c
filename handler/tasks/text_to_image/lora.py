"""A LoRA for a diffusion pipeline.

It acts through forward hooks that exist only during a render. The pipeline's weights never change, so an
adapter can be loaded or refused while another thread renders, and leaves nothing behind.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ...adapters.base_model import BaseModel
from ...adapters.tensors import Tensors, some
from ...errors import ModelError
from .lora_files import read_lora


class ImageLora:
    @torch.no_grad()
    def __init__(self, path: Path, pipeline: Any, denoiser: str, dtype: torch.dtype) -> None:
        layers = read_lora(path, pipeline, denoiser)
        if not layers:
            raise ModelError(f"the LoRA in {path} holds no tensors")
        modules = {
            _plain(f"{part}.{name}"): module
            for part, component in pipeline.components.items()
            if isinstance(component, nn.Module)
            for name, module in component.named_modules()
        }
        misfits = [name for name, layer in layers.items() if not _fits(modules.get(_plain(name)), layer)]
        if misfits:
            raise ModelError(
                f"the LoRA in {path} was not made for this model: {len(misfits)} of its {len(layers)} layers "
                f"match no linear or convolution layer in name and shape, such as {some(misfits)}"
            )
        if not all(tensor.isfinite().all() for layer in layers.values() for tensor in layer.values()):
            raise ModelError(f"the LoRA in {path} holds values that are not finite; its training diverged")
        base = BaseModel(getattr(pipeline, denoiser))
        self._updates = [_Update(modules[_plain(name)], layer, base, dtype) for name, layer in layers.items()]

    @contextmanager
    def applied(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for update in self._updates:
                hooks.enter_context(update.module.register_forward_hook(update))
            yield


def _plain(name: str) -> str:
    """Some CLIP classes, in some versions of transformers, keep their layers under `text_model`."""
    return name.replace(".text_model.", ".")


def _fits(module: Any, layer: Tensors) -> bool:
    if "a" not in layer or "b" not in layer or layer["a"].ndim < 2:
        return False
    rank = len(layer["a"])
    if isinstance(module, nn.Conv2d) and module.groups == 1:
        outputs = module.out_channels
        shapes = {"a": (rank, module.in_channels, *module.kernel_size), "b": (outputs, rank, 1, 1)}
    elif hasattr(module, "in_features") and hasattr(module, "out_features"):
        outputs = module.out_features
        shapes = {"a": (rank, module.in_features), "b": (outputs, rank)}
    else:
        return False
    return all(
        tensor.shape == shapes[kind] if kind in shapes else tensor.numel() == outputs
        for kind, tensor in layer.items()
    )


class _Update:
    """The forward hook of one layer."""

    def __init__(self, module: Any, layer: Tensors, base: BaseModel, dtype: torch.dtype) -> None:
        self.module, device = module, base.device(module)
        self.down, self.up = layer["a"].to(device, dtype), layer["b"].to(device, dtype)
        self.up_bias = layer["bias"].flatten().to(device, dtype) if "bias" in layer else None
        self.gain: torch.Tensor | None = None
        if "magnitude" in layer:
            # DoRA gives each row of the summed weight a trained length, and leaves the bias as it is.
            weight = module.weight if isinstance(module, nn.Conv2d) else base.dense_weight(module)
            weight = weight.float().cpu().flatten(1) + layer["b"].flatten(1) @ layer["a"].flatten(1)
            gain = layer["magnitude"].flatten() / weight.norm(dim=1)
            bias = 0 if module.bias is None else module.bias.float().cpu()
            per_channel = (-1, 1, 1) if isinstance(module, nn.Conv2d) else (-1,)
            self.gain = gain.view(per_channel).to(device, dtype)
            self.shift = ((1 - gain) * bias).view(per_channel).to(device, dtype)

    def __call__(self, module: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        given = inputs[0].to(self.down.dtype)
        if isinstance(module, nn.Conv2d):
            narrow = functional.conv2d(given, self.down, None, module.stride, module.padding, module.dilation)
            output += functional.conv2d(narrow, self.up, self.up_bias)
        else:
            output += functional.linear(functional.linear(given, self.down), self.up, self.up_bias)
        return output if self.gain is None else output.mul_(self.gain).add_(self.shift)
