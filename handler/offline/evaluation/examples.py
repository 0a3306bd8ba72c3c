"""The rows of an evaluation file, in the forms that TRL trains on, or as texts with labels."""

from dataclasses import dataclass
from typing import Any

from ...errors import UsageError
from ...messages import Json
from ...storage import Fetcher
from ..rows import Rows, known_fields

_TEXTS = ("text", "prompt", "sentence", "sentence1")
_PAIRS = ("text_pair", "sentence2")
_LABELS = ("label", "labels")
_COLUMNS = ("messages", "completion", "tools", "chat_template_kwargs", *_TEXTS, *_PAIRS, *_LABELS)


@dataclass(frozen=True)
class Answer:
    """What should follow a prompt or a chat. A plain text is an answer to no prompt."""

    line: int
    prompt: str | list[Json] | None
    expected: str | Json
    tools: list[Json] | None = None
    template_options: Json | None = None

    @property
    def text(self) -> str | None:
        """What a greedy answer must equal, where that can be said."""
        if isinstance(self.expected, str):
            return None if self.prompt is None else self.expected
        content = self.expected.get("content")
        return content if isinstance(content, str) and not self.expected.get("tool_calls") else None


@dataclass(frozen=True)
class Labelled:
    line: int
    instance: Json
    label: str | float


class Examples:
    """The whole file is read at once, so that a fault in it shows before any model loads."""

    def __init__(self, uri: str, fetcher: Fetcher) -> None:
        self.uri = uri
        self._rows: dict[int, Json] = {}
        for row in Rows(uri, fetcher, _COLUMNS):
            if row.error or not isinstance(row.value, str | dict):
                raise self.fault(row.line, row.error or "it is neither an object nor a string")
            fields = {"text": row.value} if isinstance(row.value, str) else known_fields(row.value, _COLUMNS)
            self._rows[row.line] = {name: value for name, value in fields.items() if value is not None}
        if not self._rows:
            raise UsageError(f"{uri} holds no rows")

    def fault(self, line: int, reason: str) -> UsageError:
        return UsageError(f"line {line} of {self.uri}: {reason}")

    def answers(self) -> list[Answer]:
        return [answer for line, row in self._rows.items() for answer in self._answers_in(line, row)]

    def labelled(self) -> list[Labelled]:
        found = []
        for line, row in self._rows.items():
            text, pair, label = (_first(row, names) for names in (_TEXTS, _PAIRS, _LABELS))
            if not (isinstance(text, str) and isinstance(label, str | int | float)):
                raise self.fault(line, "a classifier needs `text`, and one name or number as `label`")
            found.append(Labelled(line, {"prompt": text} | ({"text_pair": pair} if pair else {}), label))
        return found

    def _answers_in(self, line: int, row: Json) -> list[Answer]:
        match row:
            case {"prompt": str(prompt), "completion": str(completion)}:
                return [Answer(line, prompt, completion)]
            case {"prompt": list(prompt_turns), "completion": list(completion_turns)}:
                turns, start = prompt_turns + completion_turns, len(prompt_turns)
            case {"messages": list(turns)}:
                start = 1
            case {"text": str(text)}:
                return [Answer(line, None, text)]
            case _:
                raise self.fault(line, "give `messages`, or `prompt` and `completion`, or `text`")
        if not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in turns):
            raise self.fault(line, "each message needs a `role` and its `content`")
        answers = [
            Answer(line, turns[:at], turn, row.get("tools"), row.get("chat_template_kwargs"))
            for at, turn in enumerate(turns)
            if at >= start and turn["role"] == "assistant"
        ]
        if not answers:
            raise self.fault(line, "it has no assistant's message to score")
        return answers


def _first(row: Json, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if name in row), None)
