"""OpenAI's Responses API without its stored state: a chat completion in other words."""

import uuid
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, Field, field_validator

from ..errors import BadRequest, MarulaError
from ..messages import Event, Json, without_nulls
from .base import Call, TypedEvent
from .openai_base import Body, OpenAiCodec
from .openai_response_input import NO_STATE, chat_messages, chat_tool
from .openai_text import WHOLE_CONTEXT

_STORED = ("previous_response_id", "conversation", "prompt", "store", "background")
# For each kind of item that holds text: its id's prefix, the type of its part, and its key in a delta.
_TEXT_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "reasoning_content"),
    "message": ("msg", "output_text", "text"),
}


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    content: Json = Field({}, alias="schema")


class _Text(BaseModel):
    format: _Format | None = None


class _Reasoning(BaseModel):
    effort: str | None = None


class _ResponsesBody(Body):
    n: Literal[1] = 1
    input: list[Json] = Field(min_length=1)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[Json] = Field([])
    tool_choice: str | Json = "auto"
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    metadata: Json = Field({})
    prompt_cache_key: str = ""
    stream: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _listed(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given


class Responses(OpenAiCodec):
    idle_values: ClassVar = {
        "background": (False,),
        "include": ([], ["reasoning.encrypted_content"]),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "stream_options": ({}, {"include_obfuscation": False}),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }
    sources: ClassVar = {
        "json_schema": "text.format",
        "logprobs": "top_logprobs",
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "tokenize": "tokenize",
    }

    def __init__(self, body: Json, call: Call) -> None:
        for name in _STORED:
            if body.get(name):
                raise BadRequest(NO_STATE, name)
        fields, options = self.read(_ResponsesBody, body, call, needs="chat")
        chosen, wanted = fields.tool_choice, fields.text.format or _Format(schema={})
        schemas = {"json_schema": wanted.content, "json_object": {"type": "object"}}
        own = {
            "messages": chat_messages(fields.input, fields.instructions),
            "tools": [chat_tool(tool, f"tools.{number}") for number, tool in enumerate(fields.tools)],
            "tool_choice": chosen if isinstance(chosen, str) else chat_tool(chosen, "tool_choice"),
            "json_schema": schemas.get(wanted.type),
            "reasoning_effort": fields.reasoning.effort,
            "max_tokens": fields.max_output_tokens,
            "usage_details": True,
        }
        self.fan_out([without_nulls(own)], {"max_length": WHOLE_CONTEXT} | options, fields.seed)
        self.stream = fields.stream
        echoed = ("instructions", "max_output_tokens", "tools", "tool_choice", "metadata")
        self._head = {name: getattr(fields, name) for name in echoed} | {
            "id": _id("resp"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "parallel_tool_calls": options.get("parallel_tool_calls", True),
            "error": None,
            "incomplete_details": None,
        }
        self._items: list[Json] = []
        # The text of the last item, while it may grow.
        self._open: list[str] | None = None
        self._sent = 0

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return "instances" not in body and "input" in body and "chat" in call.served["features"]

    def explain(self, error: MarulaError) -> MarulaError:
        if isinstance(error, BadRequest) and error.field and error.field.startswith("messages"):
            return BadRequest(error.reason, "input")
        return super().explain(error)

    def reply(self, results: list[Json]) -> Json:
        # The items are built as for a stream, whose events nobody reads.
        list(self._write(results[0]))
        list(self._close(results[0]))
        return self._response(results[0])

    def chunks(self, event: Event) -> Iterator[Json]:
        if not self._sent:
            begun = self._head | {"status": "in_progress", "output": []}
            yield self._event("created", response=begun)
            yield self._event("in_progress", response=begun)
        yield from self._write(event.delta or {})

    def last_chunks(self, results: list[Json]) -> Iterator[Json]:
        yield from self._close(results[0])
        response = self._response(results[0])
        yield self._event(response["status"], response=response)

    def _response(self, result: Json) -> Json:
        read, written = result["prompt_tokens"], result["completion_tokens"]
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": result["cached_tokens"], "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": result["reasoning_tokens"]},
            "total_tokens": read + written,
        }
        cut = {"incomplete_details": {"reason": "max_output_tokens"}} if _was_cut(result) else {}
        status = "incomplete" if cut else "completed"
        return self._head | cut | {"status": status, "output": self._items, "usage": usage}

    def _event(self, kind: str, **fields: Any) -> Json:
        self._sent += 1
        return TypedEvent(type=f"response.{kind}", sequence_number=self._sent - 1, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Json:
        named = {} if "item" in fields else {"item_id": self._items[-1]["id"]}
        return self._event(kind, output_index=len(self._items) - 1, **named, **fields)

    def _of_text(self, ending: str, **fields: Any) -> Json:
        kind = self._items[-1]["type"]
        scores: Json = {"logprobs": []} if kind == "message" else {}
        return self._of_item(f"{_TEXT_ITEMS[kind][1]}.{ending}", content_index=0, **scores, **fields)

    def _part(self, text: str) -> Json:
        kind = self._items[-1]["type"]
        return {"type": _TEXT_ITEMS[kind][1], "text": text} | (
            {"annotations": []} if kind == "message" else {}
        )

    def _write(self, piece: Json) -> Iterator[Json]:
        for kind, (prefix, _, key) in _TEXT_ITEMS.items():
            if not (text := piece.get(key)):
                continue
            if self._open is None or self._items[-1]["type"] != kind:
                own: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
                yield from self._add({"type": kind, "id": _id(prefix), "content": []} | own)
                yield self._of_item("content_part.added", content_index=0, part=self._part(""))
                self._open = []
            self._open.append(text)
            yield self._of_text("delta", delta=text)
        for call in piece.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            item = {"type": "function_call", "id": _id("fc"), "call_id": call["id"], "name": name}
            yield from self._add(item | {"arguments": ""})
            yield self._of_item("function_call_arguments.delta", delta=arguments)
            yield self._of_item("function_call_arguments.done", name=name, arguments=arguments)
            yield self._done(arguments=arguments, status="completed")

    def _add(self, item: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append(item | {"status": "in_progress"})
        yield self._of_item("output_item.added", item=self._items[-1])

    def _close(self, result: Json | None = None) -> Iterator[Json]:
        if self._open is None:
            return
        part, self._open = self._part("".join(self._open)), None
        yield self._of_text("done", text=part["text"])
        yield self._of_item("content_part.done", content_index=0, part=part)
        yield self._done(content=[part], status="incomplete" if result and _was_cut(result) else "completed")

    def _done(self, **fields: Any) -> Json:
        # A new object, because the event that added the item may not have been written yet.
        self._items[-1] = self._items[-1] | fields
        return self._of_item("output_item.done", item=self._items[-1])


def _id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _was_cut(result: Json) -> bool:
    return bool(result["finish_reason"] == "length")
