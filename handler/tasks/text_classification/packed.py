"""Classifying with no padding, and with the last layer run for the pooled tokens only.

The model's own forward pass runs twice. The first pass takes all texts as one row, and stops at the last
layer's attention, whose keys and values it keeps. The second takes each text's pooled token, skips to the
last layer, and goes on through the model's own pooler and head.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from .padded import PaddedClassifier, Text

_ATTENTION = "marula_classifier"


class _ReachedLastLayer(Exception):
    pass


@dataclass
class _Batch:
    # Of each text, in the order in which they are packed.
    lengths: list[int]
    causal: bool
    device: torch.device
    # One call for each text wastes no arithmetic. One for all suits a GPU, where each call costs more.
    text_by_text: bool
    last_layer_input: Tensor | None = None
    last_keys_and_values: tuple[Tensor, Tensor] | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """From [batch, heads, tokens, size] to [batch, tokens, heads, size]."""
        options: dict[str, Any] = {"scale": scale, "enable_gqa": query.shape[1] != key.shape[1]}
        pooled = self.last_keys_and_values is not None
        if self.last_keys_and_values:
            key, value = self.last_keys_and_values
        elif self.last_layer_input is not None:
            self.last_keys_and_values = key, value
            raise _ReachedLastLayer
        causal = self.causal and not pooled

        if self.text_by_text:
            queries = query.split(1) if pooled else query.split(self.lengths, 2)
            texts = zip(queries, key.split(self.lengths, 2), value.split(self.lengths, 2), strict=True)
            outputs = [scaled_dot_product_attention(*each, is_causal=causal, **options) for each in texts]
            return torch.cat([output.transpose(1, 2) for output in outputs], 0 if pooled else 1)

        places, real, real_places = (each.to(query.device) for each in self._grid)
        key, value = key[0, :, places].transpose(0, 1), value[0, :, places].transpose(0, 1)
        query = query if pooled else query[0, :, places].transpose(0, 1)
        # Padding follows a text, so the causal mask hides it already.
        mask = None if causal else real[:, None, None]
        output = scaled_dot_product_attention(query, key, value, mask, is_causal=causal, **options).transpose(
            1, 2
        )
        return output if pooled else output.flatten(0, 1)[real_places][None]

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor, Tensor]:
        """For a padded [texts, longest] grid: each cell's packed token, and which cells hold one."""
        lengths, columns = torch.tensor(self.lengths)[:, None], torch.arange(max(self.lengths))
        real = columns < lengths
        places = lengths.cumsum(0) - lengths + columns * real
        return places.to(self.device), real.to(self.device), real.flatten().nonzero()[:, 0].to(self.device)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    marula_batch: _Batch,
    **options: Any,
) -> tuple[Tensor, None]:
    return marula_batch.attend(query, key, value, options.get("scaling")), None


AttentionInterface.register(_ATTENTION, _attention)


@contextmanager
def _skipped(layer: nn.Module) -> Iterator[None]:
    # accelerate's dispatch has a `forward` of its own there.
    own = vars(layer).get("forward")
    vars(layer)["forward"] = lambda hidden_states, *args, **kwargs: hidden_states
    try:
        yield
    finally:
        del vars(layer)["forward"]
        vars(layer).update({"forward": own} if own else {})


class PackedClassifier:
    """It suits only some models: compare it with `padded` before trusting it."""

    def __init__(self, padded: PaddedClassifier) -> None:
        self.padded, self.model, config = padded, padded.model, padded.config
        stacks = (each for each in self.model.modules() if isinstance(each, nn.ModuleList))
        *self.early_layers, self.last_layer = next(
            each for each in stacks if len(each) == config.num_hidden_layers
        )
        self.causal = any(getattr(module, "is_causal", False) for module in self.last_layer.modules())
        self.embeddings = getattr(self.model.base_model, "embeddings", None)
        self.text_by_text = self.model.device.type == "cpu"
        # Longer texts need the model's own masks.
        windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
        self.longest_text: int | None = min(filter(None, windows), default=None)

    def __call__(self, texts: Sequence[Text]) -> Tensor:
        return self.run(texts)[0]

    def run(self, texts: Sequence[Text]) -> tuple[Tensor, Tensor]:
        """The logits, and all tokens' input to the last layer."""
        config, bank, device = self.padded.config, self.padded.bank, self.model.device
        lengths = [self._tokens_that_count(text) for text in texts]
        columns: dict[str, list[Any]] = {
            "input_ids": [text.ids for text in texts],
            "position_ids": [self._positions(text) for text in texts],
        }
        if texts[0].type_ids:
            columns["token_type_ids"] = [text.type_ids for text in texts]
        inputs = {
            name: torch.tensor(
                [[x for row, n in zip(rows, lengths, strict=True) for x in row[:n]]], device=device
            )
            for name, rows in columns.items()
        }
        ends = list(itertools.accumulate(lengths))
        pooled = torch.tensor([end - 1 for end in ends] if self.causal else [0, *ends[:-1]])
        batch = _Batch(lengths, self.causal, device, self.text_by_text)

        def enter_last_layer(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            if batch.last_layer_input is None:
                batch.last_layer_input = args[0]
                return args
            return batch.last_layer_input[0, pooled, None], *args[1:]

        adapters = [text.adapter for text in texts]
        with ExitStack() as undo:
            undo.enter_context(self.last_layer.register_forward_pre_hook(enter_last_layer))
            undo.callback(setattr, config, "_attn_implementation", config._attn_implementation)
            config._attn_implementation = _ATTENTION
            with suppress(_ReachedLastLayer), bank.route(zip(adapters, lengths, strict=True)):
                self.model(**inputs, marula_batch=batch)
            for layer in self.early_layers:
                undo.enter_context(_skipped(layer))
            # A decoder refuses a batch if it has no pad token, though with one token a row any id will do.
            config.pad_token_id = self.padded.pad_id or 0
            with bank.route((adapter, 1) for adapter in adapters):
                output = self.model(
                    **{name: row[0, pooled, None] for name, row in inputs.items()}, marula_batch=batch
                )
        assert batch.last_layer_input is not None
        return output.logits.float().cpu(), batch.last_layer_input

    def _tokens_that_count(self, text: Text) -> int:
        """A decoder pools its last token that is no padding, even if the text itself ends in some."""
        count = len(text)
        while self.causal and count > 1 and text.ids[count - 1] == self.padded.pad_id:
            count -= 1
        return count

    def _positions(self, text: Text) -> list[int]:
        # RoBERTa's family counts from after the pad id, and passes over pad tokens.
        if own := getattr(self.embeddings, "create_position_ids_from_input_ids", None):
            return own(torch.tensor([text.ids]), self.padded.pad_id)[0].tolist()
        return list(range(len(text)))
