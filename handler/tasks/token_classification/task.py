"""The token-classification task: named entities and other tags, in a text of any length."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import Field
from torch import Tensor

from ...adapters.bank import Adapter
from ...descriptions import TOKEN_CLASSIFICATION
from ...engine.single_pass.inputs import Readout
from ...messages import Json
from ...text.windows import MAX_WINDOWED_CHARACTERS, Windows, require_offsets
from ..base import Options
from ..single_pass import SinglePassTask, Variant, Work, require_finite
from ..text_classification.labels import Labels
from .entities import Aggregation, Entity, continues_word, find_entities, without_overlaps


class TaggingOptions(Options):
    prompt: str = Field(max_length=MAX_WINDOWED_CHARACTERS)
    aggregation_strategy: Aggregation = "first"
    ignore_labels: frozenset[str] = frozenset({"O"})
    stride: int | None = Field(None, ge=0)


class TokenClassification(SinglePassTask[Labels]):
    description = TOKEN_CLASSIFICATION
    readout = Readout(lambda output: output.logits, per_token=True)
    options = TaggingOptions
    warm_up_instance: ClassVar[Json] = {"prompt": "Hello"}

    def read_variant(self, folder: Path, adapter: Adapter | None, tokenizer: Any) -> Variant[Labels]:
        if adapter:
            labels = self.base.head.for_adapter(folder, adapter.output_size)
        else:
            labels = Labels.of(self.model.config.id2label, None)
        return Variant(adapter, require_offsets(tokenizer, folder), self.context_of(tokenizer), labels)

    def describe(self) -> Json:
        return super().describe() | {"labels": self.default_variant.head.names}

    def prepare(self, options: TaggingOptions) -> Work:
        variant, text = self.variant_for(options), options.prompt
        encoded = variant.tokenizer(
            text, verbose=False, return_offsets_mapping=True, return_attention_mask=False
        )
        self.check_tokens(variant, encoded["input_ids"], "prompt")
        windows = Windows(encoded, 0, variant.context, options.stride)
        # As arrays, since a job may wait for long.
        offsets = np.array(encoded["offset_mapping"][windows.whole], np.int32)
        continues = continues_word(variant.tokenizer, text, encoded, windows.whole)
        names, how = variant.head.names, options.aggregation_strategy

        def result(outputs: list[Tensor]) -> Json:
            entities: list[Entity] = []
            for window, logits in zip(windows, outputs, strict=True):
                scores = require_finite(logits[window.own, : len(names)]).softmax(1).numpy()
                found = find_entities(
                    scores, offsets[window.part].tolist(), continues[window.part], names, how
                )
                entities += (each for each in found if each.label not in options.ignore_labels)
            # Tokens that share a character overlap too, and a plain list of tokens keeps them all.
            if len(windows) > 1 and (windows.stride or how != "none"):
                entities = without_overlaps(entities)
            return {"entities": [_shown(each, text) for each in entities]}

        return Work((self.text_of(variant, each.ids, each.type_ids) for each in windows), result)


def _shown(entity: Entity, text: str) -> Json:
    start, end = entity.start, entity.end
    return {"label": entity.label, "text": text[start:end], "start": start, "end": end, "score": entity.score}
