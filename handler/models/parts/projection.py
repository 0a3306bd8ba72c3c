"""Linear layers that share an input, as one GEMM, with every row's LoRA added in one more call."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor, nn

from ...adapters.adapter import Edit
from ...adapters.bank import Adapter
from ...adapters.base_model import is_linear
from ...kernels.interface import LORA_ENTRY
from ...kernels.linear import join_linears
from .base import Part
from .context import ForwardContext
from .trace import ModuleCall


def is_projection(call: ModuleCall, rows: int, dtype: torch.dtype) -> bool:
    """A linear layer that sees one row for each token. An expert sees only some, and a router may do more."""
    return (
        is_linear(call.module)
        and isinstance(call.result, Tensor)
        and call.input.dtype == dtype
        and call.input.numel() == rows * call.input.shape[-1]
    )


class Projection(Part):
    def __init__(self, calls: Sequence[ModuleCall], context: ForwardContext, adapter_slots: int) -> None:
        super().__init__(calls[0], context)
        self.layers = [call.module for call in calls]
        self.widths = [call.output.shape[-1] for call in calls]
        self.device = calls[0].output.device
        self.has_lora = False
        self._gemm = join_linears(self.layers)
        # It holds addresses of the adapters' own tensors. A slot is not read once its adapter is unloaded.
        with torch.inference_mode(False):
            shape = (adapter_slots, len(calls), LORA_ENTRY)
            self._table = torch.zeros(shape, dtype=torch.int64, device=self.device)

    def set_adapter(self, slot: int, edits: dict[nn.Module, Edit]) -> None:
        firsts = accumulate(self.widths, initial=0)
        entries = [
            self._entry(edits[layer], first, width) if layer in edits else [0] * LORA_ENTRY
            for layer, first, width in zip(self.layers, firsts, self.widths, strict=False)
        ]
        self.has_lora |= any(layer in edits for layer in self.layers)
        self._table[slot] = torch.tensor(entries)

    def _entry(self, edit: Edit, first: int, width: int) -> list[int]:
        assert edit.low_rank
        tensors = (edit.low_rank.a, edit.low_rank.b, edit.scale, edit.shift)
        a, b, scale, shift = (
            0 if each is None else self.context.kernels.lora_address(each) for each in tensors
        )
        return [a, b, len(edit.low_rank.a), first, width, scale, shift]

    def run(self, rows: Tensor) -> Tensor:
        context, out = self.context, self._gemm(rows)
        if out.dtype is not rows.dtype:
            out = out.to(rows.dtype)
        if context.lora_rank and self.has_lora:
            step = context.steps[self.device]
            runs = step.logit_adapter_runs if context.narrowed else step.adapter_runs
            context.kernels.add_lora(rows, out, self._table, runs, context.lora_rank)
        return out

    def __call__(self, rows: Tensor) -> Tensor:
        """For other parts. Where an adapter has hooks on one of the layers, each is called as a module."""
        if self.context.hooked and not self.context.hooked.isdisjoint(self.layers):
            outputs = [layer(rows).to(rows.dtype) for layer in self.layers]
            return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0].contiguous()
        return self.run(rows)


class Projections:
    """A model's projections, and which adapter has which slot in their LoRA tables."""

    def __init__(self, context: ForwardContext, rows: int, dtype: torch.dtype, adapter_slots: int) -> None:
        self._context, self._rows, self._dtype, self._slot_count = context, rows, dtype, adapter_slots
        # The modules that a step uses. An encoder's or a vision tower's are not among them.
        self.reached: set[nn.Module] = set()
        self.all: list[Projection] = []
        # Each by an adapter's uid.
        self.slots: dict[int, int] = {}
        self.ranks: dict[int, int] = {}
        # The adapter with only those edits that the tables cannot hold, if it has any.
        self.hooked: dict[int, Adapter] = {}

    def fits(self, *calls: ModuleCall) -> bool:
        return all(is_projection(call, self._rows, self._dtype) for call in calls)

    def of(self, *calls: ModuleCall) -> Projection:
        layers = [call.module for call in calls]
        if known := next((each for each in self.all if each.layers == layers), None):
            return known
        self.all.append(Projection(calls, self._context, self._slot_count))
        return self.all[-1]

    def set_adapters(self, adapters: Iterable[Adapter]) -> None:
        loaded = {adapter.uid: adapter for adapter in adapters}
        for known in (self.slots, self.ranks, self.hooked):
            for uid in known.keys() - loaded.keys():
                del known[uid]
        for uid in loaded.keys() - self.ranks.keys():
            self._add(loaded[uid])

    def clear(self) -> None:
        self.set_adapters([])
        for projection in self.all:
            projection.has_lora = False

    def _add(self, adapter: Adapter) -> None:
        layers = {layer for projection in self.all for layer in projection.layers}
        slot = min(set(range(self._slot_count)) - set(self.slots.values()), default=None)
        tabled = {
            layer: edit
            for layer, edit in adapter.edits.items()
            if slot is not None and layer in layers and edit.low_rank and edit.replacement is None
        }
        terms = [edit.low_rank for edit in tabled.values() if edit.low_rank]
        for term in terms:
            self._context.kernels.repack_lora(term.a, term.b)
        self.ranks[adapter.uid] = max((len(term.a) for term in terms), default=0)
        if slot is not None and tabled:
            self.slots[adapter.uid] = slot
            for projection in self.all:
                projection.set_adapter(slot, tabled)
        if rest := {
            module: adapter.edits[module] for module in self.reached & adapter.edits.keys() - tabled.keys()
        }:
            self.hooked[adapter.uid] = replace(adapter, edits=rest)
