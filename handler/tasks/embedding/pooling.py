"""From a text's token states to its vector, by the rules of sentence-transformers' modules."""

from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from ...errors import ModelError
from ...models.files import explained
from ...storage import FolderSource
from ...weights.sentence_modules import Module, PoolingMode, SentenceModules, weights_of
from ..activations import activation_named


class Pooler:
    """`pool` runs on the model's device, and `project` on the CPU, both in float32."""

    def __init__(self, modules: SentenceModules, folder: Path, hidden_size: int) -> None:
        self.modules = modules
        kept = [each for each in modules.after_pooling if each.kind != "Dropout"]
        self._layers = [_layer(each, folder) for each in kept]
        self.normalizes = bool(kept) and kept[-1].kind == "Normalize"
        try:
            self.dimensions = len(self.project(torch.ones(hidden_size * len(modules.pooling))))
        except RuntimeError as error:
            raise ModelError(f"the modules in {folder} do not fit the model's output: {error}") from None

    def pool(self, skipped: int, states: Tensor) -> Tensor:
        """The first `skipped` tokens are a prompt's, and do not count."""
        vectors = [_pooled(mode, states[skipped:], skipped) for mode in self.modules.pooling]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors)

    def project(self, vector: Tensor) -> Tensor:
        for layer in self._layers:
            vector = layer(vector)
        return vector[: self.modules.settings.truncate_dim]


def unit_length(vector: Tensor) -> Tensor:
    return normalize(vector, dim=0)


def _pooled(mode: PoolingMode, states: Tensor, first_position: int) -> Tensor:
    match mode:
        case "cls":
            return states[0].clone()
        case "lasttoken":
            return states[-1].clone()
        case "max":
            return states.amax(0)
        case "mean":
            return states.mean(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0) / len(states) ** 0.5
        case "weightedmean":
            weights = torch.arange(len(states)).to(states) + first_position + 1
            return weights @ states / weights.sum()


class _Dense(nn.Module):
    def __init__(self, module: Module, folder: Path) -> None:
        super().__init__()
        config = module.config
        inputs, outputs = config["in_features"], config["out_features"]
        self.linear = nn.Linear(inputs, outputs, config.get("bias", True))
        name = config.get("activation_function", "torch.nn.Tanh")
        self.activation = activation_named(name, folder / module.path)
        shortcut = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)
        self.residual = shortcut if config.get("use_residual") else None

    def forward(self, vector: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(vector))
        return output if self.residual is None else output + self.residual(vector)


def _layer(module: Module, folder: Path) -> Callable[[Tensor], Tensor]:
    if module.kind == "Normalize":
        return unit_length
    path = folder / str(weights_of(module, FolderSource(folder)))
    with explained(str(folder / module.path)):
        tensors = (
            load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        )
        layer: nn.Module
        if module.kind == "Dense":
            layer = _Dense(module, folder)
            layer.load_state_dict(tensors)
        else:
            layer = nn.LayerNorm(module.config["dimension"])
            nn.ModuleDict({"norm": layer}).load_state_dict(tensors)
    return layer.eval().requires_grad_(False)
