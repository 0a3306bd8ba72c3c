"""OpenAI's completions and chat completions."""

import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ..errors import BadRequest
from ..messages import Event, Json
from .base import DONE, Call
from .openai_base import Body, OpenAiCodec, without_nulls

# The task cuts `max_length` to the model's context.
_WHOLE_CONTEXT = 2**31 - 1


class _Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _NamedSchema(_Closed):
    name: str | None = None
    description: str | None = None
    content: Json = Field({}, alias="schema")
    # The output is bound to the schema either way.
    strict: bool | None = None


class _ResponseFormat(_Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    @model_validator(mode="after")
    def _schema_goes_with_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class _StreamOptions(_Closed):
    include_usage: bool | None = None
    include_obfuscation: Literal[False] | None = None


class _TextBody(Body):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")


class _CompletionBody(_TextBody):
    prompt: list[str] = Field(min_length=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, prompt: Any) -> Any:
        prompts = prompt if isinstance(prompt, list) else [prompt]
        if not all(isinstance(each, str) for each in prompts):
            raise ValueError("give a string or a list of strings; token ids are not supported")
        return prompts


class _ChatBody(_TextBody):
    messages: list[Json]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0


class _Text(OpenAiCodec):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def begin(self, fields: _TextBody, inputs: list[Json], options: Json) -> None:
        if fields.stream_options and not fields.stream:
            raise BadRequest("it needs stream to be true", "stream_options")
        if named := fields.response_format.json_schema:
            options["json_schema"] = named.content
        elif fields.response_format.type == "json_object":
            options["json_schema"] = {"type": "object"}
        self.stream = fields.stream
        self._usage_chunk = bool(fields.stream_options and fields.stream_options.include_usage)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": self.created,
            "model": self.model,
        }
        self.fan_out(inputs, options, fields.seed)

    @abstractmethod
    def content(self, index: int, piece: Json) -> Json:
        """A choice's text and log-probabilities, from a result or a delta."""

    def reply(self, results: list[Json]) -> Json:
        choices = [self._choice(index, result, result) for index, result in enumerate(results)]
        return self._head | {"object": self.reply_object, "choices": choices, "usage": self._usage(results)}

    def chunks(self, event: Event) -> Iterator[Json]:
        delta = {"text": ""} | (event.delta or {})
        if any(delta.values()) or event.result is not None:
            yield self._chunk([self._choice(event.index, delta, event.result)], None)

    def last_chunks(self, results: list[Json]) -> Iterator[Json | str]:
        if self._usage_chunk:
            yield self._chunk([], self._usage(results))
        yield DONE

    def _choice(self, index: int, piece: Json, result: Json | None) -> Json:
        return {"index": index, "finish_reason": result and result["finish_reason"]} | self.content(
            index, piece
        )

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._usage_chunk else chunk

    def _usage(self, results: list[Json]) -> Json:
        read = sum(result["prompt_tokens"] for result in results[:: self.choices])
        written = sum(result["completion_tokens"] for result in results)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


class Completions(_Text):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    idle_values: ClassVar = {"best_of": (1,), "echo": (False,), "logit_bias": ({},), "suffix": ("",)}
    sources: ClassVar = {"json_schema": "response_format"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_CompletionBody, body, call, needs="completions")
        if "max_length" not in options:
            options.setdefault("max_tokens", 16)
        self.begin(fields, [{"prompt": prompt} for prompt in fields.prompt], options)
        self._written: Counter[int] = Counter()

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        # Without `model`, it is more likely a predict body that lacks its envelope.
        return "instances" not in body and "prompt" in body and "model" in body

    def content(self, index: int, piece: Json) -> Json:
        if not (entries := piece.get("logprobs")):
            return {"text": piece["text"], "logprobs": None}
        offsets = []
        for entry in entries:
            offsets.append(len(self.instances[index]["prompt"]) + self._written[index])
            self._written[index] += len(entry["token"])
        logprobs = {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # Tokens that are part of a character all read alike. The chosen one wins, then the likeliest.
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top"], *reversed(entry["top"]), entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }
        return {"text": piece["text"], "logprobs": logprobs}


class Chat(_Text):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    idle_values: ClassVar = {
        "logit_bias": ({},),
        "metadata": ({},),
        "modalities": (["text"],),
        "parallel_tool_calls": (False, True),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
    }
    sources: ClassVar = {"json_schema": "response_format", "logprobs": "top_logprobs"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_ChatBody, body, call, needs="chat")
        if (limit := fields.max_completion_tokens) and options.setdefault("max_tokens", limit) != limit:
            raise BadRequest("give either this or max_completion_tokens", "max_tokens")
        options.setdefault("max_length", _WHOLE_CONTEXT)
        if fields.logprobs:
            options["logprobs"] = fields.top_logprobs
        elif fields.top_logprobs:
            raise BadRequest("it needs logprobs to be true", "top_logprobs")
        messages = [_message(message, number) for number, message in enumerate(fields.messages)]
        self.begin(fields, [{"messages": messages}], options)
        self._begun: set[int] = set()

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return "instances" not in body and "messages" in body

    def content(self, index: int, piece: Json) -> Json:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        entries = [
            _token(entry) | {"top_logprobs": list(map(_token, entry["top"]))}
            for entry in piece.get("logprobs") or ()
        ]
        return {
            "delta" if self.stream else "message": role | {"content": piece["text"]},
            "logprobs": {"content": entries} if entries else None,
        }


def _message(message: Json, number: int) -> Json:
    """Clients send an earlier reply back with its empty fields, and their own reading of it."""
    message = {
        name: value for name, value in without_nulls(message).items() if value != [] and name != "parsed"
    }
    if isinstance(parts := message.get("content"), list):
        texts = [isinstance(part, dict) and part.get("type") == "text" and part.get("text") for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise BadRequest("only parts of the type text are supported", f"messages.{number}.content")
        message["content"] = "\n".join(map(str, texts))
    if "tool_calls" in message:
        raise BadRequest("tools are not supported", f"messages.{number}.tool_calls")
    return message


def _token(entry: Json) -> Json:
    # A token that is only part of a character has lost its bytes in decoding.
    encoded = None if "\ufffd" in entry["token"] else list(entry["token"].encode())
    return {"token": entry["token"], "logprob": entry["logprob"], "bytes": encoded}
