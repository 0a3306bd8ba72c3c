"""Batches with no padding: all texts as one row, with adapters mixed.

For a pooled output there are two views of the model. The trunk runs the row through the layers, and spends
the last layer on the pooled tokens alone. The head has no layers: it takes those tokens as a batch, through
the model's own final norm, pooler and head.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ...adapters.bank import Adapter
from ...transformers_internals import attending_by
from .attention import ATTENTION, UnpaddedBatch
from .inputs import Text
from .padded import PaddedModel
from .views import StandIn, view_of

if TYPE_CHECKING:
    from .fused import FusedLayers


class UnpaddedModel:
    """It suits only some models: compare it with `padded` before trusting it."""

    # Of the batch that is running.
    _batch: UnpaddedBatch
    _one_row_each: list[tuple[Adapter | None, int]]
    _pooled_states: Tensor

    def __init__(self, padded: PaddedModel, traced: Text | None) -> None:
        """With a text to trace, the layers are fused if they are of a known kind."""
        self._padded, self._readout, self._bank = padded, padded.readout, padded.bank
        model, config = padded.model, padded.config
        stacks = (each for each in model.modules() if isinstance(each, nn.ModuleList))
        layers = next(each for each in stacks if len(each) == config.num_hidden_layers)
        self.last_layer = layers[-1]
        self._causal = any(getattr(module, "is_causal", False) for module in self.last_layer.modules())
        self._embeddings = getattr(model.base_model, "embeddings", None)
        self._device, self._dtype = model.device, model.dtype
        self.text_by_text = self._device.type == "cpu"
        # Longer texts need the model's own masks.
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self.longest_text: int | None = min(filter(None, windows), default=None)

        # A pooler takes one token of each row, so it is no part of the trunk.
        pooler = getattr(model.base_model, "pooler", None)
        swaps: dict[nn.Module, nn.Module | None] = {pooler: None} if isinstance(pooler, nn.Module) else {}
        self.fused = self._fuse(list(layers), traced) if traced else None
        swaps |= {layer: StandIn(layer, self.fused.run) for layer in layers} if self.fused else {}
        if not self._readout.per_token:
            late = {
                each: StandIn(each, self._on_pooled_tokens) for each in _beside_attention(self.last_layer)
            }
            swaps[self.last_layer] = StandIn(view_of(self.last_layer, late), self._run_last_layer)
            given = StandIn(self.last_layer, lambda *_, **__: self._pooled_states)
            self._head = view_of(model, {layers: nn.ModuleList([given])})
        self._trunk = view_of(model if self._readout.per_token else model.base_model, swaps)
        self.last_in_trunk = swaps.get(self.last_layer) or self.last_layer

    def _fuse(self, layers: list[nn.Module], traced: Text) -> "FusedLayers | None":
        if not any(isinstance(each, nn.LayerNorm) for each in self.last_layer.modules()):
            return None
        from .fused import FusedLayers

        model, inputs = self._padded.model.base_model, self._inputs([traced], [len(traced)])
        with attending_by(self._padded.config, ATTENTION):
            fused = FusedLayers(
                model,
                layers,
                lambda attend: model(**inputs, marula_attend=attend),
                lambda *args: self._batch.attend_kept(*args),
            )
        return fused if fused.parts else None

    def __call__(self, texts: Sequence[Text]) -> list[Tensor]:
        lengths = [self._tokens_that_count(text) for text in texts]
        inputs = self._inputs(texts, lengths)
        starts = itertools.accumulate(lengths[:-1], initial=0)
        pooled = torch.tensor([at + self.pooled_place(text) for at, text in zip(starts, texts, strict=True)])
        self._batch = UnpaddedBatch(lengths, self._causal, self._device, self.text_by_text, pooled)
        adapters = [text.adapter for text in texts]
        self._one_row_each = [(adapter, 1) for adapter in adapters]
        if self.fused:
            self.fused.begin(adapters)
        with attending_by(self._padded.config, ATTENTION):
            with self._bank.route(zip(adapters, lengths, strict=True)):
                output = self._trunk(**inputs, marula_attend=self._batch.attend)
            if self._readout.per_token:
                rows = self._readout.read(output)[0].split(lengths)
                return [text.output(own) for text, own in zip(texts, rows, strict=True)]
            # A decoder refuses a batch if it has no pad token, though with one token a row any id will do.
            self._padded.config.pad_token_id = self._padded.pad_id or 0
            with self._bank.route(self._one_row_each):
                output = self._head(**{name: row[0, pooled, None] for name, row in inputs.items()})
        return list(self._readout.read(output).float().cpu())

    def pooled_place(self, text: Text) -> int:
        return self._tokens_that_count(text) - 1 if self._causal else 0

    def _run_last_layer(self, layer: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._batch.pooled_only, pooled = True, self._batch.pooled
        if self.fused and self.fused.active:
            part, routing = self.fused.parts[self.last_layer], self._bank.route(self._one_row_each)
            states = part.run_pooled(states[0], pooled, routing).to(self._dtype)
            self._pooled_states = states[:, None]
            return states[None]
        states = layer(states, *args, **kwargs)
        self._pooled_states = states[0, pooled, None]
        return states

    def _on_pooled_tokens(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """After the last attention, a module works token by token. The others get zeros, at no cost."""
        pooled, tokens = self._batch.pooled, sum(self._batch.lengths)
        if not (self._batch.others_done and args and _has_rows(args[0], tokens)):
            return module(*args, **kwargs)

        def gathered(value: Any) -> Any:
            return value[..., pooled, :] if _has_rows(value, tokens) else value

        def scattered(value: Any) -> Any:
            if not _has_rows(value, len(pooled)):
                return value
            whole = value.new_zeros(*value.shape[:-2], tokens, value.shape[-1])
            whole[..., pooled, :] = value
            return whole

        with self._bank.route(self._one_row_each):
            output = module(*map(gathered, args), **{name: gathered(each) for name, each in kwargs.items()})
        return tuple(map(scattered, output)) if isinstance(output, tuple) else scattered(output)

    def _inputs(self, texts: Sequence[Text], lengths: list[int]) -> dict[str, Tensor]:
        columns: dict[str, list[Any]] = {
            "input_ids": [text.ids for text in texts],
            "position_ids": [self._positions(text) for text in texts],
        }
        if texts[0].type_ids:
            columns["token_type_ids"] = [text.type_ids for text in texts]
        kept = [[row[:n] for row, n in zip(rows, lengths, strict=True)] for rows in columns.values()]
        # torch.tensor reads a list five times as slowly.
        table = np.array([list(itertools.chain(*rows)) for rows in kept], np.int64)
        return dict(zip(columns, torch.from_numpy(table).to(self._device).split(1), strict=True))

    def _tokens_that_count(self, text: Text) -> int:
        """A decoder pools its last token that is no padding, even if the text itself ends in some."""
        count, pools_last = len(text), self._causal and not self._readout.per_token
        while pools_last and count > 1 and text.ids[count - 1] == self._padded.pad_id:
            count -= 1
        return count

    def _positions(self, text: Text) -> list[int]:
        # RoBERTa's family counts from after the pad id, and passes over pad tokens.
        if own := getattr(self._embeddings, "create_position_ids_from_input_ids", None):
            return own(torch.tensor([text.ids]), self._padded.pad_id)[0].tolist()
        return list(range(len(text)))


def _beside_attention(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts of a layer that do not hold its attention."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_container or any(hasattr(each, "is_causal") for each in child.modules()):
            yield from _beside_attention(child)
        elif not isinstance(child, nn.Dropout | nn.Identity):
            yield child


def _has_rows(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:-1] in ((1, count), (count,))
