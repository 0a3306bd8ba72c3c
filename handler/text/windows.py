"""Reading a text that is longer than the context in overlapping windows, as a fast tokenizer cuts them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..errors import BadRequest, ModelError

# All of such a text is tokenized at once.
MAX_WINDOWED_CHARACTERS = 200_000
_USUAL_STRIDE = 128


@dataclass(frozen=True)
class Window:
    ids: list[int]
    type_ids: list[int] | None
    # Where the long text's tokens lie in `ids`, and which of all its tokens they are.
    own: slice
    part: slice


class Windows:
    """One text of an encoded input is long. Each window has a part of it, and all the other tokens."""

    def __init__(self, encoded: Any, which: int, size: int, stride: int | None) -> None:
        """`which` is 1 for the second text of a pair. Neighbours share `stride` tokens."""
        self._ids, self._type_ids = encoded["input_ids"], encoded.get("token_type_ids")
        owners = encoded.sequence_ids()
        count = owners.count(which)
        first = owners.index(which) if count else 0
        # Where the whole of the long text lies in the encoded input.
        self.whole = slice(first, first + count)
        self._room = size - (len(owners) - count)
        if self._room < 1:
            raise BadRequest(f"the model reads {size} tokens, which leaves no room for this", "prompt")
        # Any more, and the work would grow faster than the text.
        most = self._room // 2
        self.stride = min(_USUAL_STRIDE, most) if stride is None else stride
        if self.stride > most:
            raise BadRequest(f"it may be at most half a window, which is {most} tokens", "stride")
        self._starts = range(0, max(count - self.stride, 1) if count else 0, self._room - self.stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Window]:
        first, end = self.whole.start, self.whole.stop
        for start in self._starts:
            stop = min(start + self._room, end - first)
            ids, type_ids = (
                row and row[:first] + row[first + start : first + stop] + row[end:]
                for row in (self._ids, self._type_ids)
            )
            yield Window(ids, type_ids, slice(first, first + stop - start), slice(start, stop))


def require_offsets(tokenizer: Any, place: object) -> Any:
    if not tokenizer.is_fast:
        raise ModelError(f"the tokenizer of {place} cannot say where a token lies. Add a tokenizer.json.")
    return tokenizer
