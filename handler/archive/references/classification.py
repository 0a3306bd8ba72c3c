"""A classifier's scores are compared label by label, its relevances with CrossEncoder's, and its zero-shot
scores with those of transformers' pipeline."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...descriptions import CANNOT_RERANK, TEXT_CLASSIFICATION
from ...errors import MarulaError, UsageError
from ...messages import Json
from .base import Comparison
from .plain import SAMPLE_TEXTS, TINY, TransformersReference
from .sentence_models import INSTALL_ADVICE, LONG_TEXT, is_installed, sentence_model

_TOP_LABELS = 5
_ZERO_SHOT_FIELDS = ("candidate_labels", "hypothesis_template", "multi_label")
_ACTIVATION_FIELDS = ("sentence_transformers", "sbert_ce_default_activation_function")
# Relevances with a smaller drift count as agreeing.
_SAME_RELEVANCE = 0.01


class ClassificationReference(TransformersReference):
    description = TEXT_CLASSIFICATION
    unit = "nats a label"
    fields = ("prompt", "text_pair", "query", *_ZERO_SHOT_FIELDS)

    def samples(self) -> list[Json]:
        pair = {"prompt": "A man is playing a guitar.", "text_pair": "Somebody makes music."}
        texts = [{"prompt": text} for text in SAMPLE_TEXTS]
        return [*texts, pair, *self._zero_shot_samples()]

    def conventions(self) -> Json:
        # Another template could make the server refuse to rerank, and then no sample would show it.
        template = {"chat template": self.tokenizer.chat_template} if self._has_one_output else {}
        return super().conventions() | template

    def further_samples(self, predict: Callable[[list[Json]], list[Json]]) -> list[Json]:
        if not self._has_one_output:
            return []
        try:
            predict([{"query": "Why?", "prompt": "Because.", "truncate": True}])
        except MarulaError as error:
            # Any other error comes again with the samples, and is judged there.
            if CANNOT_RERANK in str(error):
                return []
        if not is_installed():
            self.doubts.append(f"reranking is not compared, since {INSTALL_ADVICE}")
            return []
        return [{"query": "Was the film good?", "prompt": text} for text in (*SAMPLE_TEXTS[:2], LONG_TEXT)]

    def _zero_shot_samples(self) -> list[Json]:
        config = self.files.config
        inherited = config.id2label if self._saved_outputs in (None, config.num_labels) else {}
        names = (self.config_beside_adapter.get("id2label") or inherited).values()
        if len(names) < 2 or not any(str(name).lower().startswith("entail") for name in names):
            return []
        instance = {"prompt": SAMPLE_TEXTS[1], "candidate_labels": ["cinema", "travel", "money"]}
        return [instance, instance | {"multi_label": True, "hypothesis_template": "It is about {}."}]

    def complete(self, instance: Json) -> Json:
        if instance.get("query") is None:
            return instance
        if not is_installed():
            raise UsageError(INSTALL_ADVICE)
        return instance | {"truncate": True}

    @cached_property
    def _saved_outputs(self) -> int | None:
        return self.saved_rows(r"(classifier|score|classification_head|logits_proj)(\.out_proj)?")

    @property
    def _has_one_output(self) -> bool:
        return bool((self._saved_outputs or self.files.config.num_labels) == 1)

    def load_base(self, **options: Any) -> Any:
        if (rows := self._saved_outputs) not in (None, self.files.config.num_labels):
            options |= {"num_labels": rows, "problem_type": None, "ignore_mismatched_sizes": True}
        return super().load_base(**options)

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        if instance.get("query") is not None:
            return self._compare_relevance(instance, prediction)
        if instance.get("candidate_labels"):
            return self._compare_zero_shot(instance, prediction)
        return self._compare_labels(instance, prediction)

    def _compare_labels(self, instance: Json, prediction: Json) -> Comparison:
        inputs = self.tokenizer(instance["prompt"], instance.get("text_pair"), return_tensors="pt")
        model = self.model
        with torch.inference_mode():
            logits = model(**inputs.to(model.device)).logits[0].float().cpu()
        beside, names, served = self.config_beside_adapter, self.label_names(), prediction["scores"]
        # Labels that share a name are served with their index added.
        if len(served) != len(logits) or (len(set(names)) == len(names) and list(served) != names):
            return Comparison(0, 0, fault="its labels are not the source's")
        problem_type = beside.get("problem_type") or model.config.problem_type
        if self.adapter and not beside and len(logits) == 1:
            # transformers trains a single output as a regression.
            problem_type = problem_type or "regression"
        scores = torch.tensor(list(served.values()))
        if problem_type == "regression":
            drift = _raw_drift(scores, logits)
        else:
            apart = problem_type == "multi_label_classification" or len(logits) == 1
            drift = _probability_drift(scores, logits.sigmoid() if apart else logits.softmax(0))
        return Comparison(drift, int(prediction["index"] == logits.argmax()))

    @cached_property
    def _cross_encoder(self) -> Any:
        beside = self.config_beside_adapter
        self.model.config.update({name: beside[name] for name in _ACTIVATION_FIELDS if name in beside})
        # With the class name of a language model, which an adapter's base may be, it would score by tokens.
        names = [type(self.model).__name__]
        return sentence_model("CrossEncoder", self, self.served["context_length"], architectures=names)

    def _compare_relevance(self, instance: Json, prediction: Json) -> Comparison:
        encoder, pairs = self._cross_encoder, [(instance["query"], instance["prompt"])]
        own = torch.from_numpy(encoder.predict(pairs, show_progress_bar=False))
        measure = _probability_drift if isinstance(encoder.activation_fn, torch.nn.Sigmoid) else _raw_drift
        drift = measure(torch.tensor([prediction["relevance_score"]]), own)
        return Comparison(drift, int(drift < _SAME_RELEVANCE))

    @cached_property
    def _zero_shot(self) -> Any:
        # The pipeline looks for the entailment label here, and an adapter may bring its own.
        self.model.config.label2id = {name: index for index, name in enumerate(self.label_names())}
        return self.make_pipeline("zero-shot-classification", tokenizer=self.tokenizer)

    def _compare_zero_shot(self, instance: Json, prediction: Json) -> Comparison:
        options = {name: instance[name] for name in _ZERO_SHOT_FIELDS if instance.get(name) is not None}
        own, served = self._zero_shot(instance["prompt"], **options), prediction["scores"]
        if set(served) != set(own["labels"]):
            return Comparison(0, 0, fault="its labels are not the ones that were asked for")
        scores = torch.tensor([served[label] for label in own["labels"]])
        drift = _probability_drift(scores, torch.tensor(own["scores"]))
        return Comparison(drift, int(prediction["label"] == own["labels"][0]))


def _raw_drift(scores: Tensor, own: Tensor) -> float:
    return float(((scores - own).abs() / own.abs().clamp(min=1)).mean())


def _probability_drift(scores: Tensor, own: Tensor) -> float:
    """Probabilities are compared by their logarithms, because all confident models give about 0 and 1."""
    likeliest = own.argsort(descending=True)[:_TOP_LABELS]
    return float(((scores + TINY) / (own + TINY))[likeliest].log().abs().mean())
