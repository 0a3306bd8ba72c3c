"""Loading a quantized checkpoint through transformers, without ever making its weights dense.

Each quantized layer first gets a holder with the checkpoint's own tensors, which transformers fills and
places like any others. The holders are then turned into layers, one at a time.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..errors import ModelError
from ..kernels.formats import Weights
from ..kernels.linear import repacked_linear, replace_module
from ..kernels.memory import release_mapped_pages
from ..kernels.stock_experts import StockExperts
from ..messages import Json
from .base import Load, QuantizationMode
from .holders import Holder, Holders, Unreadable, expert_holders
from .int4 import Int4Weights, int4_linear
from .quantizer import load_with

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CheckpointMode(QuantizationMode, ABC):
    """A format that Marula reads itself."""

    stored: Json

    quantizes_on_load: ClassVar[bool] = False
    reads_checkpoints: ClassVar[bool] = True

    @abstractmethod
    def variant(self) -> str | None:
        """What sets this checkpoint apart from those that `unpack` reads, if anything does."""

    @abstractmethod
    def holds(self, stored: dict[str, Tensor], inputs: int, outputs: int) -> dict[str, Tensor]:
        """Empty tensors like those that a quantized layer must have, given the `stored` ones that it has."""

    @abstractmethod
    def unpack(self, layer: Any) -> Weights | Int4Weights:
        """Read a holder's tensors, raising ValueError if they do not agree."""

    def load_model(self, load: Load, config: Any, dense: bool = False) -> Any:
        """With `dense`, the layers are transformers' own, and hold the weights that the codes stand for."""
        holders = Holders(self.holds)
        try:
            if variant := self.variant():
                raise Unreadable(variant)
            model = load_with(holders, load, config)
        except Unreadable as reason:
            return self._leave_to_transformers(load, str(reason))
        for name in holders.layers:
            holder = model.get_submodule(name)
            with self._reading(name, holder, release=not dense):
                replace_module(
                    model, name, (_dense_linear if dense else _linear)(self._read(holder), self.dtype)
                )
        while holders.experts:
            name, stock = holders.experts.popitem()
            holder, build = (
                model.get_submodule(stock.path(name)),
                stock.filled if dense else stock.replacement,
            )
            with self._reading(name, holder, release=not dense):
                gate_up, down = self._read_experts(holder, stock)
                replace_module(model, name, build(gate_up, down, self.dtype))
        if not dense:
            model.config.quantization_config = self.stored
        return model

    def load_reference(self, load: Load, config: Any, folder: Path) -> Any:
        """Plain layers to compare answers with. transformers reads them where it can, so it can disagree."""
        return self.load_model(load, config, dense=True)

    def _leave_to_transformers(self, load: Load, reason: str) -> Any:
        log.info("This %s checkpoint has %s, so it is left to transformers", self.name, reason)
        return load()

    def _read(self, holder: Holder) -> Weights | Int4Weights:
        return (
            self.unpack(holder) if holder.is_quantized else Weights("float", holder.weight, bias=holder.bias)
        )

    def _read_experts(self, module: nn.Module, stock: StockExperts) -> list[Weights]:
        def plain_order(weights: Weights | Int4Weights) -> Weights:
            if isinstance(weights, Int4Weights) and weights.order is not None:
                raise ValueError("experts with act-order are not supported")
            return weights.in_stored_order if isinstance(weights, Int4Weights) else weights

        gate_up, down = (
            Weights.concatenated([plain_order(self._read(holder)) for holder in holders])
            for holders in expert_holders(module, stock)
        )
        # Only a tensor of all the experts is in the model's own order of rows.
        return [stock.gates_first(gate_up) if isinstance(module, Holder) else gate_up, down]

    @contextmanager
    def _reading(self, name: str, holder: nn.Module, release: bool) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ModelError(f"{name} cannot be read as {self.name}: {error}") from None
        for tensor in holder.buffers() if release else ():
            release_mapped_pages(tensor)


def _linear(weights: Weights | Int4Weights, dtype: torch.dtype) -> nn.Module:
    return (
        int4_linear(weights, dtype) if isinstance(weights, Int4Weights) else repacked_linear(weights, dtype)
    )


def _dense_linear(weights: Weights | Int4Weights, dtype: torch.dtype) -> nn.Module:
    outputs, inputs = weights.codes.shape
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = nn.Parameter(weights.dense(dtype).contiguous())
    if weights.bias is not None:
        layer.bias = nn.Parameter(weights.bias.to(dtype))
    return layer
