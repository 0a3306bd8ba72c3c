"""From each token's scores to entities, by the rules of transformers' token-classification pipeline.

The pipeline's own `postprocess` takes nine times the CPU time, which would hold up the model's steps.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Aggregation = Literal["first", "simple", "average", "max", "none"]
Offsets = Sequence[Sequence[int]]


@dataclass(frozen=True, slots=True)
class Entity:
    label: str
    start: int
    end: int
    score: float


def continues_word(tokenizer: Any, text: str, encoded: Any, whole: slice) -> list[bool]:
    """For each of the text's tokens, whether it belongs to the word of the one before."""
    offsets = encoded["offset_mapping"][whole]
    if getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):
        # The prefix, such as ##, makes a token longer than the text that it stands for.
        tokens = encoded.tokens()[whole]
        flags = [len(token) != end - start for token, (start, end) in zip(tokens, offsets, strict=True)]
    else:
        flags = [start > 0 and " " not in text[start - 1 : start + 1] for start, _ in offsets]
    unknown = tokenizer.unk_token_id
    return [flag and each != unknown for flag, each in zip(flags, encoded["input_ids"][whole], strict=True)]


def find_entities(
    scores: NDArray[np.float32],
    offsets: Offsets,
    continues: Sequence[bool],
    names: list[str],
    how: Aggregation,
) -> list[Entity]:
    """`scores` is [tokens, labels], for one window."""
    by_word = how not in ("simple", "none")
    firsts = [place for place, flag in enumerate(continues) if not (by_word and flag and place)]
    bounds = list(pairwise([*firsts, len(scores)]))
    if how == "average":
        rows = np.stack([scores[first:stop].mean(0) for first, stop in bounds])
    elif how == "max":
        rows = scores[[first + int(scores[first:stop].max(1).argmax()) for first, stop in bounds]]
    else:
        rows = scores[firsts]
    units = [
        Entity(names[label], offsets[first][0], offsets[stop - 1][1], score)
        for label, score, (first, stop) in zip(
            rows.argmax(1).tolist(), rows.max(1).tolist(), bounds, strict=True
        )
    ]
    return units if how == "none" else _grouped(units)


def _grouped(units: list[Entity]) -> list[Entity]:
    """Neighbours of one type make one entity, unless B- begins another."""
    groups: list[list[Entity]] = []
    for unit in units:
        if groups and not unit.label.startswith("B-") and _type(unit.label) == _type(groups[-1][-1].label):
            groups[-1].append(unit)
        else:
            groups.append([unit])
    return [
        Entity(run[0].label.split("-", 1)[-1], run[0].start, run[-1].end, fmean([each.score for each in run]))
        for run in groups
    ]


def _type(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label


def without_overlaps(entities: Iterable[Entity]) -> list[Entity]:
    """Where windows disagree, the longer entity wins, and then the surer one."""
    kept: list[Entity] = []
    for each in sorted(entities, key=lambda entity: entity.start):
        if kept and each.start < kept[-1].end:
            kept[-1] = max(kept[-1], each, key=lambda entity: (entity.end - entity.start, entity.score))
        else:
            kept.append(each)
    return kept
