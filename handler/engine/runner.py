"""The model runner: it owns the cache's tensors, and turns chunks into logits."""

from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from ..devices import made_current
from ..models.paged_model import PagedModel
from ..models.paged_seq2seq import PagedSeq2Seq
from ..models.parts.context import Route
from .cache_manager import CacheLayout, CacheManager
from .cuda_graphs import CudaGraphs
from .image_encoder import ImageEncoder
from .sequence import Chunk
from .sizing import reach_of
from .step import Step, logit_route, token_route


class ModelRunner:
    def __init__(self, model: PagedModel, layout: CacheLayout) -> None:
        self.model, self.cache, self.device = model, CacheManager(layout), model.devices[0]
        self.graphs: CudaGraphs | None = None
        self.images = ImageEncoder(model.vision) if model.vision else None
        size = layout.sequences * layout.table_width
        self._block_tables = {
            device: torch.zeros(len(layout.blocks) * size, dtype=torch.int32, device=device)
            for device in model.devices
        }
        attention, groups = model.attention, list(layout.blocks)
        for layer in attention.layers.values():
            reach = reach_of(model, layer)
            layer.block_table = self._block_tables[layer.device].split(size)[groups.index(reach)]
            if source := attention.sources.get(layer):
                layer.keys, layer.values = source.keys, source.values
            else:
                model.kernels.allocate(layer, layout.blocks[reach])
        for state_layer in model.state_layers:
            state_layer.allocate(layout.state_slots)

    def __call__(self, chunks: list[Chunk]) -> Tensor:
        """The logits of the chunks' logit rows. The chunks of one adapter should be neighbours."""
        model, lora = self.model, self.model.projections
        uids = {adapter.uid for chunk in chunks if (adapter := chunk.sequence.adapter)}
        step = Step.of(chunks, self.cache, model.kernels, lora.slots if uids else {}, model.position_axes)
        rank = max((lora.ranks[uid] for uid in uids), default=0)
        hooked = not uids.isdisjoint(lora.hooked)
        with made_current(self.device), ExitStack() as stack:
            self._update_block_tables()
            self._copy_blocks()
            self._encode_sources()
            images = self.images.for_step(chunks) if self.images else None
            if hooked:
                routes = (self._hooked(route(chunks)) for route in (token_route, logit_route))
                stack.enter_context(model.with_hooked_adapters(*routes))
            if images:
                stack.enter_context(images)
            logits = self.graphs.run(step, rank) if self.graphs and not (hooked or images) else None
            return self.run_eagerly(step, rank) if logits is None else logits

    def run_eagerly(self, step: Step, lora_rank: int) -> Tensor:
        flat = step.flatten()
        steps = {device: step.view(flat.to(device, non_blocking=True)) for device in self.model.devices}
        return self.model(steps, lora_rank)

    def _hooked(self, route: Route) -> Route:
        hooked = self.model.projections.hooked
        return [(hooked.get(adapter.uid) if adapter else None, rows) for adapter, rows in route]

    def _update_block_tables(self) -> None:
        if updates := self.cache.take_table_updates():
            pairs = torch.from_numpy(np.array([list(updates), list(updates.values())], np.int32))
            for device, table in self._block_tables.items():
                places, blocks = pairs.to(device, non_blocking=True)
                table[places] = blocks

    def _copy_blocks(self) -> None:
        if copies := self.cache.block_copies:
            targets, originals = torch.tensor([list(copies), list(copies.values())], device=self.device)
            for layer in self.model.attention.layers.values():
                for cache in (layer.keys, layer.values) if layer.writes_cache else ():
                    cache.index_copy_(0, targets, cache.index_select(0, originals))
            copies.clear()

    def _encode_sources(self) -> None:
        if self.cache.unencoded and isinstance(self.model, PagedSeq2Seq):
            offsets, new = self.cache.table_offsets, self.cache.unencoded
            self.cache.unencoded = []
            for adapter in dict.fromkeys(each.adapter for each in new):
                own = [each for each in dict.fromkeys(new) if each.adapter is adapter and each in offsets]
                self.model.encode([each.source for each in own], [offsets[each] for each in own], adapter)
