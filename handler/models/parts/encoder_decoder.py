"""The parts that only an encoder-decoder has: cross-attention and tables of positions."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...adapters.bank import AdapterBank
from ...kernels.interface import AttentionBatch, AttentionLayer
from .attention import FusedAttention
from .base import Part
from .context import ForwardContext
from .projection import Projections
from .trace import ModuleCall, same


class CrossAttention(Part):
    def __init__(
        self, call: ModuleCall, context: ForwardContext, projections: Projections, layer: AttentionLayer
    ) -> None:
        super().__init__(call, context)
        query, key, value, output = call.children
        self._query, self._output, self._layer = projections.of(query), projections.of(output), layer
        self.key_and_value = (key.module, value.module)

    @classmethod
    def find(
        cls, call: ModuleCall, context: ForwardContext, projections: Projections, layer: AttentionLayer
    ) -> Self | None:
        traced = call.attention
        if not traced or len(call.children) != 4 or not projections.fits(*call.children[::3]):
            return None
        bias = traced.options.get("position_bias")
        given = [each.transpose(1, 2) for each in (traced.query, traced.key, traced.value)]
        plain = all(same(child.output, each) for child, each in zip(call.children, given, strict=False))
        plain = plain and same(traced.output, call.children[3].input) and (bias is None or not bias.any())
        return cls(call, context, projections, layer) if plain else None

    def store(self, encoding: Tensor, batch: AttentionBatch) -> None:
        kv = torch.cat([layer(encoding) for layer in self.key_and_value], dim=1)
        self.context.kernels.store_kv(kv, self._layer, batch)

    def run(self, rows: Tensor) -> Tensor:
        batch = self.context.steps[self._layer.device].cross_attention
        return self._output(self.context.kernels.attention(self._query(rows), self._layer, batch, None))


class Tabulated:
    """What a module gives for every position, for the base and for each adapter that changes it."""

    def __init__(
        self, module: nn.Module, compute: Callable[[], Tensor], context: ForwardContext, bank: AdapterBank
    ) -> None:
        self._module, self._compute, self._context, self._bank = module, compute, context, bank
        self.table = compute()

    @property
    def is_changed(self) -> bool:
        return self._module in self._context.hooked

    def by_adapter(self, work: Callable[[Tensor], Tensor]) -> Tensor:
        """Each row of what `work` gives with the table of that row's adapter."""
        pieces, first = [], 0
        for adapter, rows in self._context.route:
            table = self.table
            if adapter and self._module in adapter.edits:
                with self._bank.route([(adapter, 1)]):
                    table = self._compute()
            pieces.append(work(table)[first : first + rows])
            first += rows
        return torch.cat(pieces)


class RelativeBiasAttention(FusedAttention):
    """T5's self-attention, which adds a learned score for each head and distance."""

    bias: Tabulated

    @staticmethod
    def bias_of(module: Any) -> Tensor:
        farthest = module.relative_attention_max_distance
        bias: Tensor = module.compute_bias(1, farthest + 1, past_seen_tokens=farthest)[0, :, 0]
        return bias.flip(1).float().contiguous()

    def attend(self, qkv: Tensor, layer: AttentionLayer) -> Tensor:
        plain = super().attend

        def with_bias(table: Tensor) -> Tensor:
            own = copy.copy(layer)
            own.relative_bias = table
            return plain(qkv.clone(), own)

        return self.bias.by_adapter(with_bias) if self.bias.is_changed else plain(qkv, layer)


class PositionEmbedding(nn.Module):
    """The module counts positions from the start of the batch. This looks up each row's own."""

    def __init__(
        self, module: Any, length: int, device: torch.device, context: ForwardContext, bank: AdapterBank
    ) -> None:
        super().__init__()
        self._context, self._device = context, device
        # As in fairseq, M2M-100's padding token has no position.
        self._placeless = (
            module.padding_idx if hasattr(module, "create_position_ids_from_input_ids") else None
        )
        tokens = torch.full((1, length), (self._placeless or 0) + 1, device=device)
        takes_shape = next(iter(inspect.signature(module.forward).parameters)).endswith("shape")
        argument = tokens.shape if takes_shape else tokens
        self._positions = Tabulated(module, lambda: module(argument).view(length, -1), context, bank)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        step, positions = self._context.steps[self._device], self._positions

        def look_up(table: Tensor) -> Tensor:
            return table.index_select(0, step.attention.positions)

        rows = positions.by_adapter(look_up) if positions.is_changed else look_up(positions.table)
        return rows if self._placeless is None else rows * (step.tokens != self._placeless)[:, None]
