"""The question-answering task: the span of a context that most likely answers a question."""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from ..adapters.bank import Adapter
from ..descriptions import QUESTION_ANSWERING
from ..engine.single_pass.inputs import Readout
from ..errors import BadRequest
from ..messages import Json
from ..text.windows import MAX_WINDOWED_CHARACTERS, Window, Windows, require_offsets
from .base import Options
from .single_pass import SinglePassTask, Variant, Work, require_finite

# SQuAD models are trained on windows of this many tokens.
_WINDOW = 384
_MAX_QUESTION_CHARACTERS = 10_000


class QuestionOptions(Options):
    # Two names for the question, so that it may also be a bare string.
    prompt: str | None = Field(None, max_length=_MAX_QUESTION_CHARACTERS)
    question: str | None = Field(None, max_length=_MAX_QUESTION_CHARACTERS)
    context: str = Field(max_length=MAX_WINDOWED_CHARACTERS)
    max_answer_len: int = Field(15, ge=1)
    handle_impossible_answer: bool = False
    stride: int | None = Field(None, ge=0)


class QuestionAnswering(SinglePassTask[None]):
    description = QUESTION_ANSWERING
    readout = Readout(
        lambda output: torch.stack((output.start_logits, output.end_logits), -1), per_token=True
    )
    options = QuestionOptions
    warm_up_instance: ClassVar[Json] = {"question": "?", "context": "Hello"}

    def read_variant(self, folder: Path, adapter: Adapter | None, tokenizer: Any) -> Variant[None]:
        context = min(self.context_of(tokenizer), _WINDOW)
        return Variant(adapter, require_offsets(tokenizer, folder), context, None)

    def prepare(self, options: QuestionOptions) -> Work:
        variant = self.variant_for(options)
        if options.prompt is not None and options.question is not None:
            raise BadRequest("give either this or prompt", "question")
        name = "question" if options.prompt is None else "prompt"
        question, tokenizer = getattr(options, name) or "", variant.tokenizer
        for field, text in ((name, question), ("context", options.context)):
            if not text.strip():
                raise BadRequest("give a text that is not empty", field)
        # A model that pads on the left, such as XLNet, was trained with the context first.
        which = int(tokenizer.padding_side == "right")
        pair = (question, options.context) if which else (options.context, question)
        encoded = tokenizer(*pair, verbose=False, return_offsets_mapping=True, return_attention_mask=False)
        if (count := encoded.sequence_ids().count(1 - which)) > variant.context // 2:
            raise BadRequest(f"it has {count} tokens, and the limit is {variant.context // 2}", name)
        self.check_tokens(variant, encoded["input_ids"], "context")
        windows = Windows(encoded, which, variant.context, options.stride)
        if not windows:
            raise BadRequest("it holds no tokens", "context")
        offsets = _word_offsets(encoded, windows.whole, options.context)

        def result(outputs: list[Tensor]) -> Json:
            found = [
                _best_span(window, logits, tokenizer.cls_token_id, options.max_answer_len)
                for window, logits in zip(windows, outputs, strict=True)
            ]
            score, first, last, _ = max(found, key=lambda each: each[0])
            start, end = int(offsets[first, 0]), int(offsets[last, 1])
            # There is no answer only if every window says so.
            if options.handle_impossible_answer and (none := min(each[3] for each in found)) > score:
                score, start, end = none, 0, 0
            return {"answer": options.context[start:end], "start": start, "end": end, "score": score}

        return Work((self.text_of(variant, each.ids, each.type_ids) for each in windows), result)


def _word_offsets(encoded: Any, whole: slice, context: str) -> NDArray[np.int32]:
    """Where the word of each token of the context starts and ends. An answer is made of whole words."""
    offsets = np.array(encoded["offset_mapping"][whole], np.int32)
    words = np.array(encoded.word_ids()[whole], np.int32)
    if words[0] == words[-1] and " " in context.strip():
        # This tokenizer does not split a text into words.
        return offsets
    firsts, lasts = np.searchsorted(words, words), np.searchsorted(words, words, "right") - 1
    return np.stack((offsets[firsts, 0], offsets[lasts, 1]), 1)


def _best_span(
    window: Window, logits: Tensor, cls_id: int | None, longest: int
) -> tuple[float, int, int, float]:
    """Its score, its first and last tokens in the whole context, and the score of giving no answer."""
    # A model points at its classification token where it finds no answer.
    no_answer = window.ids.index(cls_id) if cls_id in window.ids else None
    allowed = torch.zeros(len(logits), 1, dtype=torch.bool)
    allowed[window.own] = True
    if no_answer is not None:
        allowed[no_answer] = True
    scores = require_finite(logits).masked_fill(~allowed, -torch.inf).softmax(0)
    starts, ends = scores[window.own].T
    spans = torch.outer(starts, ends).triu().tril(min(longest, len(starts)) - 1)
    first, last = divmod(int(spans.argmax()), len(starts))
    none = 0.0 if no_answer is None else float(scores[no_answer].prod())
    return float(spans[first, last]), window.part.start + first, window.part.start + last, none
