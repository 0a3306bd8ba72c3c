"""Chunks to logits, by the fastest way that is open to them."""

from torch import Tensor

from ..devices import made_current
from .batching import HostBatch
from .cuda_graphs import Graphs
from .fused_model import FusedModel
from .paged_model import PagedModel
from .sequence import Chunk


class ModelRunner:
    """All three ways share the weights and the KV cache, so each step may take another."""

    def __init__(
        self, paged: PagedModel, fused: FusedModel | None = None, graphs: Graphs | None = None
    ) -> None:
        self.paged, self.fused, self.graphs = paged, fused, graphs
        self.device = paged.layers[0].device

    def allocate(self, blocks: int) -> None:
        for layer in self.paged.layers:
            self.paged.backend.allocate(layer, blocks)

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        with made_current(self.device):
            return self._run(chunks)

    def _run(self, chunks: list[Chunk]) -> Tensor:
        fused, adapters = self.fused, {each.uid for chunk in chunks if (each := chunk.sequence.adapter)}
        if fused is None or not adapters <= fused.adapter_slots.keys():
            return self.paged(chunks)
        batch = HostBatch.of(chunks, fused.backend, fused.adapter_slots if adapters else {})
        if self.graphs and (logits := self.graphs.run(batch)) is not None:
            return logits
        packed = batch.to(self.device)
        return fused.logits(fused.hidden(packed), packed)
