"""Log-probabilities of many tokens, kept as numbers and written as JSON without an object for each.

A long answer with 20 alternatives a token would otherwise take ten times the memory of its reply.
"""

import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import add
from typing import Any

from pydantic_core import to_json

from ..messages import Json, LazyJson

# About what one token and its score take as JSON.
_ENTRY_BYTES = 64
_Row = tuple["array[int]", "array[float]"]


class _Memo(dict[int, Any]):
    def __init__(self, make: Callable[[int], Any]) -> None:
        self._make = make

    def __missing__(self, token: int) -> Any:
        return self.setdefault(token, self._make(token))


@dataclass(frozen=True)
class Style:
    """How a wire format words a token: its fields besides `logprob`, and the key of its alternatives."""

    fields: Callable[[int, str], Json]
    top: str


NATIVE = Style(lambda token, text: {"token": text, "token_id": token}, "top")


class TokenTexts:
    """Each token's text, and the start of its JSON in each style, made when first needed."""

    def __init__(self, decoder: Any) -> None:
        self._decode = functools.partial(decoder.decode, skip_special_tokens=False)
        self.texts = _Memo(self._text)
        self._heads: dict[Style, _Memo] = {}

    def _text(self, token: int) -> str:
        # Alone, a token would lose its leading space.
        alone, twice = self._decode([token]), self._decode([token, token])
        return str(twice[len(alone) :] if twice == f"{alone} {alone}" else alone)

    def heads(self, style: Style) -> _Memo:
        def head(token: int) -> bytes:
            return ascii_json(style.fields(token, self.texts[token]))[:-1] + b',"logprob":'

        return self._heads.setdefault(style, _Memo(head))


ascii_json = functools.partial(to_json, ensure_ascii=True, inf_nan_mode="null")


class Logprobs(LazyJson):
    """For each position, its token and then its alternatives. A token with no score has NaN."""

    def __init__(self, vocabulary: TokenTexts, style: Style = NATIVE, rows: Iterable[_Row] = ()) -> None:
        self.vocabulary, self.style, self.rows = vocabulary, style, list(rows)

    def append(self, token: int, logprob: float, top: Sequence[tuple[int, float]] = ()) -> None:
        tokens, values = zip((token, logprob), *top, strict=True)
        self.rows.append((array("i", tokens), array("d", values)))
        # Decoded now, so that answers which end together do not all pay for it in one step.
        for each in tokens:
            self.vocabulary.texts[each]

    def __len__(self) -> int:
        return len(self.rows)

    def __add__(self, other: "Logprobs") -> "Logprobs":
        return Logprobs(self.vocabulary, self.style, self.rows + other.rows)

    def since(self, start: int) -> "Logprobs":
        return Logprobs(self.vocabulary, self.style, self.rows[start:])

    def styled(self, style: Style) -> "Logprobs":
        return Logprobs(self.vocabulary, style, self.rows)

    def chosen(self) -> tuple[list[str], list[float]]:
        """The text and the score of each position's own token."""
        texts = self.vocabulary.texts
        return [texts[tokens[0]] for tokens, _ in self.rows], [values[0] for _, values in self.rows]

    def scored_texts(self) -> Iterator[tuple[list[str], list[float]]]:
        text = self.vocabulary.texts.__getitem__
        return ((list(map(text, tokens)), values.tolist()) for tokens, values in self.rows)

    def size(self) -> int:
        return _ENTRY_BYTES * sum(len(tokens) for tokens, _ in self.rows)

    def pieces(self) -> Iterable[bytes]:
        head, top = self.vocabulary.heads(self.style).__getitem__, self.style.top.encode()
        for tokens, values in self.rows:
            own, *others = map(add, map(head, tokens), ascii_json(values.tolist())[1:-1].split(b","))
            yield b'%b,"%b":[%b%b]}' % (own, top, b"},".join(others), b"}" if others else b"")
