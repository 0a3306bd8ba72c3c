"""An encoder-decoder on the paged engine: its decoder runs from parts, and its encoder in padded batches."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutput

from ..adapters.bank import Adapter, AdapterBank
from ..kernels.interface import AttentionBatch, KernelBackend
from ..transformers_internals import forward_name
from .check import Unsupported
from .context_length import seq2seq_length
from .paged_model import TRACED_TOKENS, PagedModel
from .parts.attention import FusedAttention
from .parts.base import Part, replaced
from .parts.context import ForwardContext
from .parts.encoder_decoder import CrossAttention, PositionEmbedding, RelativeBiasAttention, Tabulated
from .parts.mlp import GatedMlp
from .parts.norm import RmsNorm
from .parts.paged_attention import plain_attention
from .parts.projection import Projections
from .parts.trace import ModuleCall, Tracer

_TRACED_SOURCE = 3


class PagedSeq2Seq(PagedModel):
    def __init__(
        self,
        model: Any,
        trace: ModuleCall,
        bank: AdapterBank,
        kernels: KernelBackend,
        adapter_slots: int,
        fuse: bool,
    ) -> None:
        if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
            raise Unsupported("it is an encoder-decoder that spans several GPUs")
        self._bias: Tabulated | None = None
        super().__init__(model, trace, bank, kernels, adapter_slots, fuse)
        if self.attention.layers.keys() - self.parts.keys():
            raise Unsupported("its attention has a shape of its own")
        # Its decoder is given no positions, and beams fork only caches that are kept whole.
        if self._rotaries or any(layer.window or layer.chunk for layer in self.attention.layers.values()):
            raise Unsupported("it is an encoder-decoder with RoPE or a sliding window")
        self._cross = [part for part in self.parts.values() if isinstance(part, CrossAttention)]
        self.projections.reached -= {layer for part in self._cross for layer in part.key_and_value}
        self._encoder, self._encoder_context = model.get_encoder(), ForwardContext(kernels)
        self._encoder_parts = self._find_encoder_parts() if fuse else []
        self._encoder_attention = plain_attention(self._encoder)

    @staticmethod
    def language_model(model: Any) -> Any:
        return model.get_decoder()

    @staticmethod
    def tracing_forward(model: Any) -> Callable[[Tensor, Tensor], Tensor]:
        encoding = model.get_encoder()(
            input_ids=torch.arange(4, 4 + _TRACED_SOURCE, device=model.device)[None]
        )[0]
        return partial(_decode, model, BaseModelOutput(encoding))

    def _recognise(self, call: ModuleCall, fuse: bool) -> Part | None:
        if not call.attention:
            return super()._recognise(call, fuse)
        context, projections, layer = self._context, self.projections, self.attention.layers[call.module]
        if layer in self.attention.cross:
            # Only its shape matters from here on: the keys and values are in the cache.
            self._no_encoding = BaseModelOutput(call.children[1].input)
            return CrossAttention.find(call, context, projections, layer)
        if call.attention.options.get("position_bias") is None:
            return FusedAttention.find(call, context, projections, layer, self.parts)
        # Layers with no table of their own take the last one's.
        for child in call.children:
            if not projections.fits(child):
                self._bias = Tabulated(
                    child.module, partial(RelativeBiasAttention.bias_of, call.module), context, self._bank
                )
        linears = list(filter(projections.fits, call.children))
        part = RelativeBiasAttention.find(
            replace(call, children=linears, operations=[], constants=[]), context, projections, layer, {}
        )
        if part and self._bias:
            part.bias, layer.relative_bias = self._bias, self._bias.table
        return part if self._bias else None

    def _find_encoder_parts(self) -> list[Part]:
        tokens, context = (
            torch.arange(4, 4 + TRACED_TOKENS, device=self.model.device)[None],
            self._encoder_context,
        )
        projections = Projections(context, TRACED_TOKENS, self.model.dtype, adapter_slots=0)
        calls = Tracer().run(self._encoder, lambda: self._encoder(input_ids=tokens)).walk()
        found = (
            RmsNorm.find(call, context) or GatedMlp.find(call, context, projections)
            for call in calls
            if call.input is not None and call.output is not None
        )
        return list(filter(None, found))

    def install(self) -> None:
        super().install()
        decoder = self.model.get_decoder()
        if positions := getattr(decoder, "embed_positions", None):
            length = seq2seq_length(self.model.config, "decoder", None)
            own = PositionEmbedding(positions, length, self.model.device, self._context, self._bank)
            self._installed.enter_context(replaced(decoder, "embed_positions", own))
        self._encoder_forwards = {
            part: getattr(part.module, forward_name(part.module)) for part in self._encoder_parts
        }
        for part in self._encoder_parts:
            self._installed.enter_context(replaced(part.module, forward_name(part.module), part.forward))

    def _forward(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        return _decode(self.model, self._no_encoding, tokens, position_ids)

    def encode(self, sources: list[list[int]], table_offsets: list[int], adapter: Adapter | None) -> None:
        """Run the encoder, and store each source's keys and values for cross-attention."""
        with ExitStack() as stack:
            hooked = frozenset(adapter.edits if adapter else ())
            stack.enter_context(self._encoder_attention())
            stack.enter_context(replaced(self._encoder_context, "hooked", hooked))
            for part, forward in self._encoder_forwards.items() if hooked else ():
                if not hooked.isdisjoint(part.bypassed):
                    stack.enter_context(replaced(part.module, forward_name(part.module), forward))
            stack.enter_context(self._bank.route([(adapter, 1)]))
            for group in self._groups_of_like_length(sources):
                self._encode([sources[index] for index in group], [table_offsets[index] for index in group])

    def _groups_of_like_length(self, sources: list[list[int]]) -> Iterator[list[int]]:
        # Padding costs a CPU what real tokens cost. A GPU gains more from having fewer batches.
        shortest_share = 0.9 if self.model.device.type == "cpu" else 0.25
        waiting = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        while waiting:
            group = [
                each for each in waiting if len(sources[each]) >= shortest_share * len(sources[waiting[0]])
            ]
            waiting = waiting[len(group) :]
            yield group

    def _encode(self, sources: list[list[int]], table_offsets: list[int]) -> None:
        width, device = len(sources[0]), self.model.device
        ids = torch.tensor([source + [0] * (width - len(source)) for source in sources], device=device)
        positions = torch.arange(width, dtype=torch.int32).expand(len(sources), -1)
        mask = positions < torch.tensor([[len(source)] for source in sources])
        encoding = self._encoder(input_ids=ids, attention_mask=mask.to(ids))[0].flatten(0, 1)
        offsets = torch.tensor(table_offsets, dtype=torch.int32)[:, None].where(mask, -1)
        positions, offsets = (each.flatten().contiguous().to(device) for each in (positions, offsets))
        batch = AttentionBatch(positions, positions, offsets, positions.new_empty(0, 2), 0)
        for part in self._cross:
            part.store(encoding, batch)


def _decode(model: Any, encoding: Any, tokens: Tensor, position_ids: Tensor) -> Tensor:
    logits: Tensor = model(
        encoder_outputs=encoding, decoder_input_ids=tokens.long()[None], use_cache=False
    ).logits
    return logits[0]
