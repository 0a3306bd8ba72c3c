"""Tokens to text as they arrive, with no broken character and no leaked stop string."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from ..transformers_internals import has_stock_decoding

_BROKEN = "\ufffd"
# transformers' clean-up removes the space from patterns up to this long, such as " n't".
_LONGEST_CLEAN_UP = 4
_Value = TypeVar("_Value")


def cached_on_tokenizer(function: Callable[..., _Value]) -> Callable[..., _Value]:
    """The values are freed with the tokenizer, the first argument. `lru_cache` would keep it alive."""

    @functools.wraps(function)
    def cached(tokenizer: Any, *others: Hashable) -> _Value:
        values: dict[Hashable, _Value] = vars(tokenizer).setdefault("_marula_cache", {})
        if (key := (function, *others)) not in values:
            values[key] = function(tokenizer, *others)
        return values[key]

    return cached


@cached_on_tokenizer
def _cleans_up(tokenizer: Any) -> bool:
    """Llama 3's config asks for the clean-up, and transformers ignores that for its kind of tokenizer."""
    if not tokenizer.clean_up_tokenization_spaces:
        return False
    return " ." not in tokenizer.decode(tokenizer.encode("a .", add_special_tokens=False))


def quickest_decoder(tokenizer: Any) -> Any:
    """Where transformers adds nothing to the Rust decoder, going round it saves most of the time."""
    adds_nothing = has_stock_decoding(tokenizer) and not _cleans_up(tokenizer)
    return tokenizer.backend_tokenizer if adds_nothing else tokenizer


@cached_on_tokenizer
def special_tokens(tokenizer: Any) -> dict[str, int]:
    return {added.content: token for token, added in tokenizer.added_tokens_decoder.items() if added.special}


@cached_on_tokenizer
def _hidden(tokenizer: Any, kept: frozenset[str]) -> frozenset[int] | None:
    """The special tokens that are left out of the text, or None if all are."""
    special = special_tokens(tokenizer)
    return None if kept.isdisjoint(special) else frozenset(special[text] for text in special.keys() - kept)


class Detokenizer:
    """`context` is the tokens that the text continues: they decide whether it starts with a space.

    Of the special tokens, only those in `kept` appear in the text.
    """

    def __init__(
        self, tokenizer: Any, context: Sequence[int] = (), kept: frozenset[str] = frozenset()
    ) -> None:
        self._hidden = _hidden(tokenizer, kept) if kept else None
        self._cleans_up = _cleans_up(tokenizer)
        self._tokenizer = quickest_decoder(tokenizer)
        # A token's text depends on its neighbours, so each is decoded behind those last shown.
        # A character has up to four bytes, so one of these tails starts at a whole one.
        for length in range(4, 8):
            self._shown = list(context[-length:])
            self._shown_text = self._decode(self._shown)
            if not self._shown_text.startswith(_BROKEN):
                break
        self._held: list[int] = []

    def _decode(self, tokens: list[int]) -> str:
        if self._hidden:
            tokens = [token for token in tokens if token not in self._hidden]
        text: str = self._tokenizer.decode(tokens, skip_special_tokens=self._hidden is None) if tokens else ""
        return text

    def peek(self, tokens: list[int]) -> str:
        """The text that is held back, followed by that of `tokens`."""
        return self._decode(self._shown + self._held + tokens)[len(self._shown_text) :]

    def push(self, token: int) -> str:
        """The text that this token settles."""
        self._held.append(token)
        text = self.peek([])
        may_lose_space = self._cleans_up and " " in (self._shown_text + text)[1 - _LONGEST_CLEAN_UP :]
        if not text or text.endswith(_BROKEN) or may_lose_space:
            return ""
        self._shown, self._held = self._held, []
        self._shown_text = self._decode(self._shown)
        return text

    def whole(self, tokens: list[int]) -> str:
        """What pushing all of `tokens` would give, in one decoding unless a character is broken."""
        text = self.peek(tokens)
        return "".join(map(self.push, tokens)) + self.peek([]) if _BROKEN in text else text


class StopStrings:
    """Passes text on until a stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found = False

    def push(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.found, self.held = True, ""
            return text[: min(starts)]
        opening = (
            start for start in range(len(text)) if any(s.startswith(text[start:]) for s in self._stops)
        )
        safe = next(opening, len(text))
        self.held = text[safe:]
        return text[:safe]
