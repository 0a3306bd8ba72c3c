"""A classifier's scores are compared label by label."""

from typing import Any

import torch

from ...descriptions import TEXT_CLASSIFICATION
from ...messages import Json
from .base import Comparison
from .plain import SAMPLE_TEXTS, TINY, TransformersReference

_TOP_LABELS = 5


class ClassificationReference(TransformersReference):
    description = TEXT_CLASSIFICATION
    unit = "nats a label"
    fields = ("prompt", "text_pair")

    def samples(self) -> list[Json]:
        pair = {"prompt": "A man is playing a guitar.", "text_pair": "Somebody makes music."}
        return [*({"prompt": text} for text in SAMPLE_TEXTS), pair]

    def load_base(self, **options: Any) -> Any:
        rows = self.saved_rows(r"(classifier|score|classification_head|logits_proj)(\.out_proj)?")
        if rows not in (None, self.files.config.num_labels):
            options |= {"num_labels": rows, "problem_type": None, "ignore_mismatched_sizes": True}
        return super().load_base(**options)

    @torch.inference_mode()
    def compare(self, instance: Json, prediction: Json) -> Comparison:
        inputs = self.tokenizer(instance["prompt"], instance.get("text_pair"), return_tensors="pt")
        logits = self.model(**inputs.to(self.model.device)).logits[0].float().cpu()
        beside, names, served = self.config_beside_adapter, self.label_names(), prediction["scores"]
        # Labels that share a name are served with their index added.
        if len(served) != len(logits) or (len(set(names)) == len(names) and list(served) != names):
            return Comparison(0, 0, fault="its labels are not the source's")
        problem_type = beside.get("problem_type") or self.model.config.problem_type
        if self.adapter and not beside and len(logits) == 1:
            # transformers trains a single output as a regression.
            problem_type = problem_type or "regression"
        drift = _drift(torch.tensor(list(served.values())), logits, problem_type)
        return Comparison(drift, int(prediction["index"] == logits.argmax()))


def _drift(scores: torch.Tensor, logits: torch.Tensor, problem_type: str | None) -> float:
    """Probabilities are compared by their logarithms, because all confident models give about 0 and 1."""
    if problem_type == "regression":
        return float(((scores - logits).abs() / logits.abs().clamp(min=1)).mean())
    apart = problem_type == "multi_label_classification" or len(logits) == 1
    own = logits.sigmoid() if apart else logits.softmax(0)
    likeliest = logits.argsort(descending=True)[:_TOP_LABELS]
    return float(((scores + TINY) / (own + TINY))[likeliest].log().abs().mean())
