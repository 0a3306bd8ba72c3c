"""Cutting a text, or a pair of texts, to a model's context as its tokenizer would."""

from typing import Any

_COLUMNS = ("input_ids", "token_type_ids")


def encode_truncated(
    tokenizer: Any, text: str, pair: str | None, limit: int, only_first: bool = False
) -> dict[str, list[int]]:
    """A fast tokenizer's own truncation pairs each leftover piece of one text with each of the other, which
    takes quadratic memory. So the whole input is encoded, and then tokens are dropped."""
    if not tokenizer.is_fast:
        return dict(
            tokenizer(
                text, pair, truncation="only_first" if only_first else True, max_length=limit, verbose=False
            )
        )
    if not pair:
        text = enough_of(tokenizer, text, limit)
    encoded = tokenizer(text, pair, verbose=False, return_attention_mask=False)
    owners = encoded.sequence_ids()
    first, second = ([place for place, owner in enumerate(owners) if owner == each] for each in (0, 1))
    room = max(limit - owners.count(None), 0)
    kept = {place for place, owner in enumerate(owners) if owner is None}
    counts = _longest_first(len(first), len(second), room)
    if only_first:
        counts = min(len(first), max(room - len(second), 0)), len(second)
    for places, count in zip((first, second), counts, strict=True):
        kept.update(places[len(places) - count :] if tokenizer.truncation_side == "left" else places[:count])
    return {name: [encoded[name][place] for place in sorted(kept)] for name in _COLUMNS if name in encoded}


def enough_of(tokenizer: Any, text: str, limit: int) -> str:
    """The end of a text that is kept, with so much to spare that the cut changes no token within `limit`."""
    size = 16 * limit
    while size < len(text):
        part = text[-size:] if tokenizer.truncation_side == "left" else text[:size]
        if len(tokenizer.encode(part, verbose=False)) > 2 * limit + 128:
            return part
        size *= 2
    return text


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text keeps. The longer loses tokens until they are level, and keeps an odd one."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
