"""From logits to labelled scores, by the rules of transformers' text-classification pipeline."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from ...errors import ModelError
from ...messages import Json
from ...weights.configs import ADAPTER_CONFIG, CONFIG, read_config
from ..single_pass import require_finite


@dataclass(frozen=True)
class Labels:
    names: list[str]
    problem_type: str | None

    @classmethod
    def of(cls, id2label: dict[Any, Any], problem_type: str | None) -> Self:
        by_index = {str(index): str(name) for index, name in id2label.items()}
        names = [by_index.get(str(index), f"LABEL_{index}") for index in range(len(by_index))]
        # Scores are keyed by name, so a repeated one would lose a score.
        uses = Counter(names)
        return cls([f"{name}_{i}" if uses[name] > 1 else name for i, name in enumerate(names)], problem_type)

    def for_adapter(self, folder: Path, head_size: int | None) -> "Labels":
        """PEFT saves no labels, so they come from a config.json beside the adapter, or else from the base."""
        count = head_size or len(self.names)
        config = read_config(folder / CONFIG)
        inherited = self if count == len(self.names) else Labels([f"LABEL_{i}" for i in range(count)], None)
        id2label = config.get("id2label") or dict(enumerate(inherited.names))
        if not isinstance(id2label, dict) or len(id2label) != count:
            raise ModelError(f"id2label in {folder / CONFIG} must name the head's {count} labels")
        problem_type = config.get("problem_type") or inherited.problem_type
        has_head = head_size or read_config(folder / ADAPTER_CONFIG).get("task_type") == "SEQ_CLS"
        # transformers trains one output as a regression, and notes that only in the config.
        if count == 1 and has_head and not (config or problem_type):
            problem_type = "regression"
        return Labels.of(id2label, problem_type)

    def result(self, logits: Tensor) -> Json:
        logits = require_finite(logits[: len(self.names)])
        if self.problem_type == "regression":
            scores = logits
        elif self.problem_type == "multi_label_classification" or len(self.names) == 1:
            scores = logits.sigmoid()
        else:
            scores = logits.softmax(0)
        index = int(logits.argmax())
        return {
            "label": self.names[index],
            "index": index,
            "scores": dict(zip(self.names, scores.tolist(), strict=True)),
            "logits": logits.tolist(),
        }
