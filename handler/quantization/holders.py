"""Modules that stand in for quantized layers, and take a checkpoint's tensors as they are stored."""

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.stock_experts import PROJECTIONS, StockExperts
from .quantizer import Steps, owner_finder, stored_tensors

Tensors = dict[str, Tensor]
# What a layer must hold, given what is stored for it, its inputs and its outputs.
Holds = Callable[[Tensors, int, int], Tensors]

# The tensors that show a layer to be quantized. The last two belong to all of a block's experts at once.
_QUANTIZED = re.compile(r"qweight|scales|weight_(packed|scale\w*)|\w+_proj_(blocks|\w*scale\w*)")
# The usual names of one expert's gate, up and down layers.
_EXPERT_LAYERS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class Unreadable(Exception):
    """What a checkpoint has that its mode does not read."""


class Holder(nn.Module):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, tensors: Tensors, inputs: int, outputs: int, is_quantized: bool = True) -> None:
        super().__init__()
        self.in_features, self.out_features, self.is_quantized = inputs, outputs, is_quantized
        for name, tensor in ({"bias": None} | tensors).items():
            self.register_buffer(name, tensor)
        if "weight" not in tensors:
            # Some models initialize a child's weight from its parent.
            self.weight = torch.empty(0, device="cpu")


class ScaledActivation(nn.Module):
    """Where no linear layer comes before the one that AWQ scaled, the activation undoes that scale."""

    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.act = activation
        self.scales = nn.Parameter(scales)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.act(inputs) / self.scales
        return outputs


class Holders(Steps):
    """Puts the holders in, and remembers where."""

    def __init__(self, holds: Holds) -> None:
        self._holds = holds
        self.layers: list[str] = []
        self.experts: dict[str, StockExperts] = {}

    def prepare(self, model: Any, files: list[str]) -> None:
        stored, find = defaultdict[str, Tensors](dict), owner_finder(model)
        reshaped = set()
        for name, tensor in stored_tensors(files).items():
            owner, is_reshaped = find(name)
            stored[owner][name.rpartition(".")[2]] = tensor
            reshaped |= {owner} if is_reshaped else set()
        quantized = {owner for owner, tensors in stored.items() if _is_quantized(tensors)}
        if both := quantized & reshaped:
            raise Unreadable(f"quantized tensors that transformers reshapes, as in {min(both)}")
        modules = dict(model.named_modules())
        self.keeps_experts_apart = any(
            re.search(r"\.experts\.\d+\.", name) for name in quantized - modules.keys()
        )
        for name, module in modules.items():
            if stock := StockExperts.find(module):
                self._hold_experts(model, name, stock, stored)
            elif name not in quantized or name in {each.path(at) for at, each in self.experts.items()}:
                continue
            elif type(module) in (nn.Linear, Conv1D) or (
                isinstance(module, nn.Linear) and not list(module.children())
            ):
                inputs, outputs = module.weight.shape[:: 1 if isinstance(module, Conv1D) else -1]
                model.set_submodule(name, self._holder(stored[name], inputs, outputs, module.bias))
                self.layers.append(name)
            elif stored[name].keys() == {"scales"}:
                model.set_submodule(name, ScaledActivation(module, torch.empty(stored[name]["scales"].shape)))
            else:
                raise Unreadable(f"a quantized {type(module).__name__}, {name}")
        held = tuple(f"{each.path(name)}." for name, each in self.experts.items())
        for name in sorted(quantized - modules.keys()):
            block, found, _ = name.rpartition(".experts.")
            if found and f"{block}.experts" in modules and not name.startswith(held):
                raise Unreadable(f"quantized experts of an unknown kind, as in {name}")

    def _holder(self, stored: Tensors, inputs: int, outputs: int, bias: Tensor | None) -> Holder:
        is_quantized = _is_quantized(stored)
        tensors = (
            self._holds(stored, inputs, outputs) if is_quantized else {"weight": torch.empty(outputs, inputs)}
        )
        tensors |= {} if bias is None else {"bias": bias.new_empty(outputs)}
        return Holder(tensors, inputs, outputs, is_quantized)

    def _hold_experts(self, model: Any, name: str, stock: StockExperts, stored: dict[str, Tensors]) -> None:
        path = stock.path(name)
        (_, hidden), (_, inner) = (stock.shapes[each] for each in PROJECTIONS)
        bias = getattr(stock.experts, "down_proj_bias", None)
        names = next((each for each in _EXPERT_LAYERS if f"{path}.0.{each[0]}" in stored), None)
        module: nn.Module
        if _is_quantized(stored.get(path, {})):
            if not any(name.endswith("_blocks") for name in stored[path]):
                raise Unreadable(f"experts that are quantized in one tensor, as in {path}")
            tensors: Tensors = {}
            for projection, (outputs, inputs) in stock.shapes.items():
                own = self._holds(_without_prefix(stored[path], projection), inputs, outputs)
                own |= {} if bias is None else {"bias": bias.new_empty(outputs)}
                tensors |= {f"{projection}_{k}": t.new_empty(stock.count, *t.shape) for k, t in own.items()}
            module = Holder(tensors, hidden, hidden)
        elif names and self.keeps_experts_apart:
            sizes = dict(zip(names, ((hidden, inner), (hidden, inner), (inner, hidden)), strict=True))
            module = nn.ModuleList(
                nn.ModuleDict(
                    {k: self._holder(stored[f"{path}.{i}.{k}"], *size, bias) for k, size in sizes.items()}
                )
                for i in range(stock.count)
            )
        else:
            return
        model.set_submodule(path, module)
        self.experts[name] = stock


def expert_holders(module: Any, stock: StockExperts) -> list[list[Holder]]:
    """The holders whose rows, one after another, make up each of the two projections."""
    if not isinstance(module, Holder):
        layers = [list(expert.values()) for expert in module]
        return [[holder for each in layers for holder in each[:2]], [each[2] for each in layers]]
    tensors = {name: tensor.flatten(0, 1) for name, tensor in module.named_buffers()}
    return [
        [Holder(_without_prefix(tensors, projection), inputs, stock.count * outputs)]
        for projection, (outputs, inputs) in stock.shapes.items()
    ]


def like_stored(stored: Tensors, *names: str) -> Tensors:
    """Empty tensors for those of `names` that are stored."""
    return {name: torch.empty_like(stored[name]) for name in names if name in stored}


def required(stored: Tensors, name: str) -> Tensors:
    """An empty tensor like a stored one. If none is stored, the loader reports it as missing."""
    return like_stored(stored, name) or {name: torch.empty(1)}


def _without_prefix(tensors: Tensors, projection: str) -> Tensors:
    prefix = f"{projection}_"
    return {name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)}


def _is_quantized(tensors: Tensors) -> bool:
    weight = tensors.get("weight")
    return any(map(_QUANTIZED.fullmatch, tensors)) or (weight is not None and weight.element_size() == 1)
