"""Labels of the client's own, by the rules of transformers' zero-shot-classification pipeline."""

from typing import Any

import torch
from torch import Tensor

from ...errors import BadRequest
from ...messages import Json
from ..single_pass import require_finite
from .labels import Labels

MAX_CANDIDATES = 256
_TEMPLATE = "This example is {}."


def split_at_commas(value: Any) -> Any:
    return [each.strip() for each in value.split(",") if each.strip()] if isinstance(value, str) else value


def entailment_index(labels: Labels) -> int | None:
    found = (index for index, name in enumerate(labels.names) if name.lower().startswith("entail"))
    return next(found, None) if len(labels.names) > 1 else None


def hypotheses(labels: Labels, candidates: list[str], template: str | None) -> list[str]:
    if entailment_index(labels) is None:
        raise BadRequest("this needs an entailment model, which has a label `entailment`", "candidate_labels")
    if len(set(candidates)) < len(candidates):
        raise BadRequest("one of them is repeated", "candidate_labels")
    template = _TEMPLATE if template is None else template
    if template.count("{}") != 1:
        raise BadRequest("it must hold {} once, where the label goes", "hypothesis_template")
    # Not `format`, with which a template could ask for any amount of padding.
    return [template.replace("{}", each) for each in candidates]


def zero_shot_result(labels: Labels, candidates: list[str], multi_label: bool, outputs: list[Tensor]) -> Json:
    rows = require_finite(torch.stack([each[: len(labels.names)] for each in outputs]))
    entailment = entailment_index(labels)
    logits = rows[:, entailment]
    if multi_label or len(candidates) == 1:
        # Each label alone: entailment against contradiction, which is at the other end of the head.
        logits = logits - rows[:, -1 if entailment == 0 else 0]
    return Labels(candidates, "multi_label_classification" if multi_label else None).result(logits)
