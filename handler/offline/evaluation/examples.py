"""The rows of an evaluation file, in the forms that TRL trains on, or as texts with labels."""

import json
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from ...errors import UsageError, first_fault
from ...messages import Json, without_nulls
from ...storage import Fetcher
from ...tasks.chat_options import Message
from ..rows import Rows, known_fields

_TEXTS = ("text", "prompt", "sentence", "sentence1")
_PAIRS = ("text_pair", "sentence2")
_LABELS = ("label", "labels")
# A table can hold these only as JSON text, and TRL's datasets often hold tools so.
_STRUCTURED = ("messages", "tools", "chat_template_kwargs")
_COLUMNS = ("completion", *_STRUCTURED, *_TEXTS, *_PAIRS, *_LABELS)


@dataclass(frozen=True)
class ExpectedAnswer:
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
        return None if self.expected.get("tool_calls") else text_of(self.expected)


def text_of(turn: Json) -> str:
    return "\n".join(part["text"] for part in turn["content"])


class _Chat(BaseModel):
    """Messages are read as a request's are."""

    messages: list[Message]
    tools: list[Json] = []
    chat_template_kwargs: Json = {}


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
            for name in fields.keys() & _STRUCTURED:
                fields[name] = self._decoded(row.line, name, fields[name])
            self._rows[row.line] = without_nulls(fields)
        if not self._rows:
            raise UsageError(f"{uri} holds no rows")

    def fault(self, line: int, reason: str) -> UsageError:
        return UsageError(f"line {line} of {self.uri}: {reason}")

    def answers(self) -> list[ExpectedAnswer]:
        found = [answer for line, row in self._rows.items() for answer in self._answers_in(line, row)]
        if all(each.text == "" for each in found):
            raise UsageError(f"every answer in {self.uri} is empty")
        return found

    def labelled(self) -> list[Labelled]:
        found = []
        for line, row in self._rows.items():
            text, pair, label = (_first(row, names) for names in (_TEXTS, _PAIRS, _LABELS))
            if not (isinstance(text, str) and isinstance(label, str | int | float)):
                raise self.fault(line, "a classifier needs `text`, and one name or number as `label`")
            found.append(Labelled(line, {"prompt": text} | ({"text_pair": pair} if pair else {}), label))
        if not any(each.instance["prompt"] for each in found):
            raise UsageError(f"every text in {self.uri} is empty")
        return found

    def _decoded(self, line: int, name: str, value: Any) -> Any:
        try:
            return json.loads(value.strip() or "null") if isinstance(value, str) else value
        except (ValueError, RecursionError):
            raise self.fault(line, f"`{name}` is text that is not valid JSON") from None

    def _answers_in(self, line: int, row: Json) -> list[ExpectedAnswer]:
        match row:
            case {"prompt": str(prompt), "completion": str(completion)}:
                return [ExpectedAnswer(line, prompt, completion)]
            case {"prompt": list(prompt_turns), "completion": list(completion_turns)}:
                turns, start = prompt_turns + completion_turns, len(prompt_turns)
            case {"messages": list(turns)}:
                start = 1
            case {"text": str(text)}:
                return [ExpectedAnswer(line, None, text)]
            case _:
                raise self.fault(line, "give `messages`, or `prompt` and `completion`, or `text`")
        try:
            chat = _Chat.model_validate(row | {"messages": turns})
        except ValidationError as error:
            raise self.fault(line, ": ".join(first_fault(error))) from None
        if any(part.image_url for message in chat.messages for part in message.content):
            raise self.fault(line, "it has an image, and only text is scored")
        # A template may read keys of its own, such as `thinking`.
        turns = [
            without_nulls(turn) | read.model_dump(exclude_none=True)
            for turn, read in zip(turns, chat.messages, strict=True)
        ]
        answers = [
            ExpectedAnswer(line, turns[:at], turn, chat.tools, chat.chat_template_kwargs)
            for at, turn in enumerate(turns)
            if at >= start and turn["role"] == "assistant"
        ]
        if not answers:
            raise self.fault(line, "it has no assistant's message to score")
        return answers


def _first(row: Json, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if name in row), None)
