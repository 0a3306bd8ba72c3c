"""Linear layers that share an input, as one product, with every row's LoRA added in one more call."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..adapters.bank import Adapter
from ..kernels.interface import KernelBackend
from ..kernels.linear import join_linears


class Projection:
    def __init__(
        self, parts: dict[str, Any], backend: KernelBackend, adapter_slots: int, device: torch.device
    ) -> None:
        self.names = list(parts)
        self.max_rank = 0
        self._backend = backend
        self._product = join_linears(list(parts.values()))
        self._widths = [part.out_features for part in parts.values()]
        # It holds addresses of the adapters' own tensors. A slot is not read once its adapter is unloaded.
        with torch.inference_mode(False):
            self._table = torch.zeros(adapter_slots, len(parts), 5, dtype=torch.int64, device=device)

    def set_adapter(self, slot: int, adapter: Adapter) -> None:
        entries = []
        for name, first, width in zip(
            self.names, accumulate(self._widths, initial=0), self._widths, strict=False
        ):
            if term := adapter.low_rank.get(name):
                self._backend.repack_lora(term.a, term.b)
                self.max_rank = max(self.max_rank, len(term.a))
            entries.append(
                [term.a.data_ptr(), term.b.data_ptr(), len(term.a), first, width] if term else [0] * 5
            )
        self._table[slot] = torch.tensor(entries)

    def __call__(self, x: Tensor, adapter_runs: Tensor | None) -> Tensor:
        out = self._product(x)
        if self.max_rank and adapter_runs is not None:
            self._backend.add_lora(x, out, self._table, adapter_runs, self.max_rank)
        return out
