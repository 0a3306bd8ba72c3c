"""A classifier's scores are compared label by label."""

from typing import Any, ClassVar

import torch
from transformers import AutoModelForSequenceClassification

from ...messages import Json
from ...tasks.loading import load_config
from ...weights.configs import CONFIG, read_config
from .base import Comparison
from .plain import SAMPLE_TEXTS, TransformersReference


class ClassificationReference(TransformersReference):
    auto_class = AutoModelForSequenceClassification
    unit = "in a score"
    tolerances: ClassVar = {
        "float32": 0.0005,
        "float16": 0.01,
        "bfloat16": 0.05,
        "8bit": 0.1,
        "4bit": 0.05,
        "int8": 0.15,
        "awq": 0.05,
        "gptq": 0.05,
    }
    fields = ("prompt", "text_pair")

    def samples(self) -> list[Json]:
        pair = {"prompt": "A man is playing a guitar.", "text_pair": "Somebody makes music."}
        return [*({"prompt": text} for text in SAMPLE_TEXTS), pair]

    def load_options(self) -> dict[str, Any]:
        rows = self.saved_rows(r"(classifier|score|classification_head|logits_proj)(\.out_proj)?")
        if rows in (None, load_config(self.spec).num_labels):
            return {}
        return {"num_labels": rows, "problem_type": None, "ignore_mismatched_sizes": True}

    @torch.inference_mode()
    def compare(self, instance: Json, prediction: Json) -> Comparison:
        inputs = self.tokenizer(instance["prompt"], instance.get("text_pair"), return_tensors="pt")
        logits = self.model(**inputs.to(self.model.device)).logits[0].float().cpu()
        # PEFT saves a head, but not its labels. Those are in a config.json beside it, if anywhere.
        beside = read_config(self.adapter / CONFIG) if self.adapter else {}
        by_index = beside.get("id2label") or self.model.config.id2label
        names = [str(by_index[index]) for index in sorted(by_index, key=int)]
        served = prediction["scores"]
        # Labels that share a name are served with their index added.
        if len(served) != len(logits) or (len(set(names)) == len(names) and list(served) != names):
            return Comparison(0, 0, fault="its labels are not the source's")
        own = _scores(logits, beside.get("problem_type") or self.model.config.problem_type)
        # A regression's scores have no bound, so large ones are compared in proportion.
        apart = (torch.tensor(list(served.values())) - own).abs() / own.abs().clamp(min=1)
        return Comparison(float(apart.max()), int(prediction["index"] == logits.argmax()))


def _scores(logits: torch.Tensor, problem_type: str | None) -> torch.Tensor:
    """As transformers' pipeline gives them."""
    if problem_type == "regression":
        return logits
    return (
        logits.sigmoid()
        if problem_type == "multi_label_classification" or len(logits) == 1
        else logits.softmax(0)
    )
