"""OpenAI chat bodies as the instances of a predict request, marked as for Google's vLLM container."""

import itertools
from collections.abc import Iterable, Iterator

from ..errors import BadRequest, MarulaError, TooLarge
from ..messages import Event, Json
from .base import Call
from .body import MAX_INSTANCES, write_body
from .openai_text import Chat
from .predict import MAX_REPEATED_BYTES, Predict

_MARK = "@requestFormat"


class MarkedChat(Chat):
    """A whole chat body that carries the mark at its top level."""

    def __init__(self, body: Json, call: Call) -> None:
        if body[_MARK] != "chatCompletions":
            raise BadRequest('must be "chatCompletions"', _MARK)
        super().__init__(_unmarked(body), call)

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return _MARK in body and "instances" not in body


def _unmarked(body: Json) -> Json:
    return {name: value for name, value in body.items() if name != _MARK}


class ChatInstances(Predict):
    """Each prediction is a whole chat completion. A stream is OpenAI's own."""

    def __init__(self, body: Json, call: Call) -> None:
        self._chats: list[Chat] = []
        self._count = self._size = 0
        # At the top level, the mark holds for every instance.
        self._mark = body.get(_MARK)
        super().__init__(_unmarked(body), call)
        if self.stream and len(self._chats) > 1:
            raise BadRequest("a streamed request can have only one chat completion", "stream")
        self.instances = [instance for chat in self._chats for instance in chat.instances]

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        given = body.get("instances")
        return isinstance(given, list) and any(
            isinstance(each, dict) and _MARK in each for each in (body, *given)
        )

    def instance(self, fields: Json, index: int) -> Json:
        if fields.pop(_MARK, self._mark) != "chatCompletions":
            raise BadRequest('must be "chatCompletions", in every instance', _MARK)
        if adapter := fields.pop("adapter", None):
            fields["model"] = adapter
        chat = Chat(fields | {"stream": self.stream}, self.call)
        self._chats.append(chat)
        self._count += chat.choices
        self._size += chat.choices * len(write_body(fields))
        if self._count > MAX_INSTANCES or self._size > MAX_REPEATED_BYTES:
            raise TooLarge("the instances ask for too many choices together; send them in parts")
        return fields

    def reply(self, results: list[Json]) -> Json:
        unread = iter(results)
        return {
            "predictions": [chat.reply(list(itertools.islice(unread, chat.choices))) for chat in self._chats]
        }

    def chunks(self, event: Event) -> Iterator[Json]:
        return self._chats[0].chunks(event)

    def last_chunks(self, results: list[Json]) -> Iterable[Json | str]:
        return self._chats[0].last_chunks(results)

    def explain(self, error: MarulaError) -> MarulaError:
        reworded = self._chats[0].explain(error)
        if isinstance(error, BadRequest) and isinstance(reworded, BadRequest) and error.index is not None:
            owners = [index for index, chat in enumerate(self._chats) for _ in chat.instances]
            reworded.index = owners[error.index]
        return reworded
