"""Quantizing each layer as soon as it is read, so that the plain model never has to fit in memory."""

import re
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..kernels.formats import Weights
from ..kernels.linear import quantized, repacked_linear, replace_module
from ..kernels.memory import release_mapped_pages, trim_heap
from ..kernels.stock_experts import PROJECTIONS, StockExperts
from .base import Load
from .quantizer import Steps, load_with

# The layers of the repeated blocks have a number in their names.
_IN_BLOCK = re.compile(r"\.\d+\.")
# Routers are small, and rounding them would send tokens to other experts.
_ROUTER = re.compile(r"\.router(\.|$)|[._]gate$")


class _Rounding(Steps):
    def __init__(self, weight_format: Literal["int8", "fp8"], dense: bool) -> None:
        self._format, self._dense = weight_format, dense
        # For each tensor that is still to come: its shape, and whether it is stored as [in, out].
        self._wanted: dict[str, tuple[torch.Size, bool]] = {}
        self.weights: dict[str, Weights] = {}
        self.experts: dict[str, StockExperts] = {}

    def prepare(self, model: Any, files: list[str]) -> None:
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for name, module in model.named_modules():
            if stock := StockExperts.find(module):
                self.experts[name] = stock
                for each in PROJECTIONS:
                    shape = getattr(stock.experts, each).shape
                    self._wanted[f"{stock.path(name)}.{each}"] = shape, stock.transposed
            elif type(module) in (nn.Linear, Conv1D) and _IN_BLOCK.search(name) and not _ROUTER.search(name):
                self._wanted[f"{name}.weight"] = module.weight.shape, type(module) is Conv1D
        self._wanted = {name: each for name, each in self._wanted.items() if name not in tied}

    def converts(self, name: str) -> bool:
        return name in self._wanted

    def convert(self, name: str, tensor: Tensor) -> Tensor:
        shape, transposed = self._wanted.pop(name)
        if tensor.shape != shape:
            # transformers goes on to report it.
            return tensor
        rows = (tensor.mT if transposed else tensor).flatten(0, -2)
        weights = quantized(Weights("float", rows), self._format)
        if self._dense:
            values = weights.dense(tensor.dtype)
            return values.view(tensor.mT.shape).mT.contiguous() if transposed else values.view(shape)
        self.weights[name] = weights
        release_mapped_pages(tensor)
        # The codes pin the freed float32 copies in the heap, where they would outgrow the plain model.
        trim_heap()
        # It keeps the shape, the type and the device, and takes no memory.
        return tensor.new_zeros(()).expand(shape)


@torch.no_grad()
def load_quantizing(
    load: Load, config: Any, weight_format: Literal["int8", "fp8"], dense: bool = False
) -> Any:
    """The model, with the linear layers and the experts of its blocks in 8 bits.

    With `dense`, they are transformers' own, and hold the weights that the codes stand for.
    """
    steps = _Rounding(weight_format, dense)
    model = load_with(steps, load, config, converting=True)
    for name, stock in steps.experts.items():
        keys = {each: f"{stock.path(name)}.{each}" for each in PROJECTIONS}
        if all(key in steps.weights for key in keys.values()):
            gate_up, down = (replace(steps.weights.pop(k), bias=stock.bias(each)) for each, k in keys.items())
            dtype = stock.experts.down_proj.dtype
            replace_module(model, name, stock.replacement(stock.gates_first(gate_up), down, dtype))
    # In the model's order, so that the layers which share an input lie side by side.
    for name in [name for name, _ in model.named_modules() if f"{name}.weight" in steps.weights]:
        weights, layer = steps.weights.pop(f"{name}.weight"), model.get_submodule(name)
        replace_module(model, name, repacked_linear(replace(weights, bias=layer.bias), layer.weight.dtype))
        trim_heap()
    return model
