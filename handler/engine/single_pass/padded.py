"""Padded batches through the model's own forward pass, which suits any model."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...adapters.bank import AdapterBank
from .inputs import Readout, Text


class PaddedModel:
    """A batch has one adapter: some models, such as DeBERTa, feed their layers tensors that rows share."""

    def __init__(self, model: Any, bank: AdapterBank, readout: Readout) -> None:
        self.model, self.bank, self.readout = model, bank, readout
        self.config = model.config.get_text_config()
        self.pad_id: int | None = getattr(self.config, "pad_token_id", None)

    def __call__(self, texts: Sequence[Text]) -> list[Tensor]:
        # A decoder pools its last token that is no padding. If it has no pad id, take one that ends no text.
        ends = {text.ids[-1] for text in texts}
        pad_id = next(i for i in itertools.count() if i not in ends) if self.pad_id is None else self.pad_id
        self.config.pad_token_id = pad_id
        width = max(map(len, texts))

        def padded(rows: list[Any], value: int) -> Tensor:
            return torch.tensor(
                [row + [value] * (width - len(row)) for row in rows], device=self.model.device
            )

        inputs = {
            "input_ids": padded([text.ids for text in texts], pad_id),
            "attention_mask": padded([[1] * len(text) for text in texts], 0),
        }
        if texts[0].type_ids:
            inputs["token_type_ids"] = padded([text.type_ids for text in texts], 0)
        with self.bank.route([(texts[0].adapter, len(texts))]):
            rows = self.readout.read(self.model(**inputs))
        if self.readout.per_token:
            return [text.output(row[: len(text)]) for row, text in zip(rows, texts, strict=True)]
        return list(rows.float().cpu())
