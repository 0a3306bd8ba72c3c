"""Tags and extracted answers are compared by the probabilities that the source gives them."""

import itertools
import math
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import torch

from ...descriptions import QUESTION_ANSWERING, TOKEN_CLASSIFICATION
from ...messages import Json
from .base import Comparison
from .plain import SAMPLE_TEXTS, TINY, TransformersReference

_PEOPLE = "Marie Curie moved from Warsaw to Paris in 1891, and later taught at the Sorbonne."
_MAX_ANSWER_TOKENS = 15


def _gap(score: float, expected: float) -> float:
    return abs(math.log((score + TINY) / (expected + TINY)))


def _windows(model: Any, tokenizer: Any, *texts: str, **cutting: Any) -> Iterator[tuple[Any, Any]]:
    """The tokenizer's own encoding of each window, and the model's output for it."""
    encoded = tokenizer(*texts, return_overflowing_tokens=True, **cutting)
    for index, encoding in enumerate(encoded.encodings):
        inputs = {name: [encoded[name][index]] for name in tokenizer.model_input_names if name in encoded}
        with torch.inference_mode():
            output = model(**{name: torch.tensor(row, device=model.device) for name, row in inputs.items()})
        yield encoding, output


class TaggingReference(TransformersReference):
    description = TOKEN_CLASSIFICATION
    unit = "nats a token"

    def samples(self) -> list[Json]:
        return [{"prompt": text} for text in (_PEOPLE, *SAMPLE_TEXTS)]

    def complete(self, instance: Json) -> Json:
        """Every token is shown: where two labels nearly tie, rounding could regroup whole entities."""
        return instance | {"aggregation_strategy": "none", "ignore_labels": [], "stride": 0}

    def load_base(self, **options: Any) -> Any:
        if (rows := self.saved_rows("(classifier|score)")) not in (None, self.files.config.num_labels):
            options |= {"num_labels": rows, "ignore_mismatched_sizes": True}
        return super().load_base(**options)

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        names = self.label_names()
        cutting = {"truncation": True, "max_length": self.served["context_length"]}
        tokens = [
            (tuple(span), scores)
            for encoding, output in _windows(self.model, self.tokenizer, instance["prompt"], **cutting)
            for span, special, scores in zip(
                encoding.offsets,
                encoding.special_tokens_mask,
                output.logits[0].float().softmax(1),
                strict=True,
            )
            if not special
        ]
        served = prediction["entities"]
        if [(each["start"], each["end"]) for each in served] != [span for span, _ in tokens]:
            return Comparison(0, 0, fault="its tokens are not the source's")
        if len(set(names)) < len(names):
            names = [f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names)]
        if any(each["label"] not in names for each in served):
            return Comparison(0, 0, fault="its labels are not the source's")
        gaps, agreeing = [0.0] * (not served), int(not served)
        for each, (_, scores) in zip(served, tokens, strict=True):
            own = float(scores[names.index(each["label"])])
            gaps.append(max(_gap(each["score"], own), _gap(own, float(scores.max()))))
            agreeing += own == float(scores.max())
        return Comparison(fmean(gaps), agreeing, len(gaps))


class AnswerReference(TransformersReference):
    description = QUESTION_ANSWERING
    unit = "nats an answer"
    fields = ("prompt", "question", "context")

    def samples(self) -> list[Json]:
        context = " ".join((_PEOPLE, *SAMPLE_TEXTS[1:]))
        questions = ("Who moved?", "Where did she teach?", "How late was the order?")
        return [{"question": each, "context": context} for each in questions]

    def complete(self, instance: Json) -> Json:
        return instance | {"stride": 0}

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        question = instance.get("question") or instance["prompt"]
        size = self.served["context_length"]
        scores = answer_scores(self.model, self.tokenizer, question, instance["context"], size, 0)
        own, best = scores.get((prediction["start"], prediction["end"])), max(scores.values())
        if own is None:
            return Comparison(0, 0, fault="its answer is no span that the source can give")
        # A score is the product of two probabilities.
        return Comparison(max(_gap(prediction["score"], own), _gap(own, best)) / 2, int(own == best))


def answer_scores(
    model: Any, tokenizer: Any, question: str, context: str, size: int, stride: int
) -> dict[tuple[int, int], float]:
    """The best score of each span of whole words, by its characters. Every span is tried."""
    which = int(tokenizer.padding_side == "right")
    texts = (question, context) if which else (context, question)
    cutting = {"truncation": "only_second" if which else "only_first", "max_length": size, "stride": stride}
    words = tokenizer(*texts, verbose=False).encodings[0]
    splits = " " not in context.strip() or words.word_to_chars(1, which) is not None
    scores: dict[tuple[int, int], float] = {}
    for encoding, output in _windows(model, tokenizer, *texts, **cutting):
        own = [place for place, owner in enumerate(encoding.sequence_ids) if owner == which]
        marker = [place for place, each in enumerate(encoding.ids) if each == tokenizer.cls_token_id][:1]
        starts, ends = (
            each[0, own + marker].float().softmax(0).tolist()
            for each in (output.start_logits, output.end_logits)
        )
        spans = [
            words.word_to_chars(encoding.word_ids[place], which) if splits else encoding.offsets[place]
            for place in own
        ]
        for first, more in itertools.product(range(len(own)), range(_MAX_ANSWER_TOKENS)):
            if (last := first + more) < len(own):
                span = spans[first][0], spans[last][1]
                scores[span] = max(scores.get(span, 0), starts[first] * ends[last])
    return scores
