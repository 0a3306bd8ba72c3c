"""OpenAI's completions and chat completions."""

import functools
import itertools
import math
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ..errors import BadRequest
from ..messages import Event, Json, LazyJson
from ..text.logprobs import Logprobs, Style, ascii_json
from .base import DONE, Call
from .openai_base import Body, OpenAiCodec

# The task cuts `max_length` to the model's context.
WHOLE_CONTEXT = 2**31 - 1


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
    # These ask nothing of the answer.
    metadata: Json = Field({})
    prompt_cache_key: str = ""
    response_format: _ResponseFormat = _ResponseFormat(type="text")


class _CompletionBody(_TextBody):
    prompt: list[Any] = Field(min_length=1)

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and all(isinstance(each, str | list) for each in prompt)
        return prompt if several else [prompt]


class _ChatBody(_TextBody):
    messages: list[Json]
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = 0


class _Text(OpenAiCodec):
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def begin(self, fields: _TextBody, inputs: list[Json], options: Json, call: Call) -> None:
        if fields.stream_options and not fields.stream:
            raise BadRequest("it needs stream to be true", "stream_options")
        if named := fields.response_format.json_schema:
            options["json_schema"] = named.content
        elif fields.response_format.type == "json_object":
            options["json_schema"] = {"type": "object"}
        if "usage_details" in call.served["options"]:
            options["usage_details"] = True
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
        return self._body(self.reply_object, choices) | {"usage": self._usage(results)}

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

    def _body(self, kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": kind, "system_fingerprint": self._version, "choices": choices}

    @functools.cached_property
    def _version(self) -> str:
        """Known once the first instance has its adapter, which is before any output."""
        return self.trace.version

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = self._body(self.chunk_object, choices)
        return chunk | {"usage": usage} if self._usage_chunk else chunk

    def _usage(self, results: list[Json]) -> Json:
        read = sum(result["prompt_tokens"] for result in results[:: self.choices])
        written = sum(result["completion_tokens"] for result in results)
        cached = sum(result.get("cached_tokens", 0) for result in results[:: self.choices])
        reasoned = sum(result.get("reasoning_tokens", 0) for result in results)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoned},
        }


class _TopByText(LazyJson):
    def __init__(self, logprobs: Logprobs) -> None:
        self._logprobs = logprobs

    def size(self) -> int:
        return self._logprobs.size() // 2

    def pieces(self) -> Iterable[bytes]:
        for texts, values in self._logprobs.scored_texts():
            top = dict(zip(texts[1:], values[1:], strict=True))
            if len(top) < len(texts) - 1:
                # Tokens that are part of a character all read alike. The likeliest wins, or the chosen one.
                top |= zip(texts[:0:-1], values[:0:-1], strict=True)
            top[texts[0]] = values[0]
            yield b"null" if math.isnan(values[0]) else ascii_json(top)


class Completions(_Text):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"
    idle_values: ClassVar = {"best_of": (1,), "echo": (False,), "logit_bias": ({},), "suffix": ("",)}
    sources: ClassVar = {"json_schema": "response_format", "tokenize": "tokenize"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_CompletionBody, body, call, needs="completions")
        if "max_length" not in options:
            options.setdefault("max_tokens", 16)
        self.begin(fields, [{"prompt": prompt} for prompt in fields.prompt], options, call)
        self._written: Counter[int] = Counter()

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        # Without `model`, it is more likely a predict body that lacks its envelope.
        return "instances" not in body and "prompt" in body and "model" in body

    def content(self, index: int, piece: Json) -> Json:
        scored = [piece[name] for name in ("prompt_logprobs", "logprobs") if name in piece]
        if not scored:
            return {"text": piece["text"], "logprobs": None}
        logprobs: Logprobs = sum(scored[1:], scored[0])
        instance = self.instances[index]
        start = 0 if instance.get("echo") or isinstance(instance["prompt"], list) else len(instance["prompt"])
        texts, values = logprobs.chosen()
        *offsets, end = itertools.accumulate(map(len, texts), initial=start + self._written[index])
        self._written[index] = end - start
        listed = {
            "tokens": texts,
            "token_logprobs": [value if math.isfinite(value) else None for value in values],
            "top_logprobs": _TopByText(logprobs),
            "text_offset": offsets,
        }
        return {"text": piece["text"], "logprobs": listed}


def _with_bytes(_: int, text: str) -> Json:
    # A token that is only part of a character has lost its bytes in decoding.
    return {"token": text, "bytes": None if "\ufffd" in text else list(text.encode())}


_CHAT_STYLE = Style(_with_bytes, "top_logprobs")


class Chat(_Text):
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    idle_values: ClassVar = {
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
        "store": (False,),
    }
    sources: ClassVar = {"json_schema": "response_format", "logprobs": "top_logprobs", "tokenize": "tokenize"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_ChatBody, body, call, needs="chat")
        if (limit := fields.max_completion_tokens) and options.setdefault("max_tokens", limit) != limit:
            raise BadRequest("give either this or max_completion_tokens", "max_tokens")
        options.setdefault("max_length", WHOLE_CONTEXT)
        if fields.logprobs:
            options["logprobs"] = fields.top_logprobs
        elif fields.top_logprobs:
            raise BadRequest("it needs logprobs to be true", "top_logprobs")
        self.begin(fields, [{"messages": fields.messages}], options, call)
        # For each choice that has begun, how many calls it has made.
        self._calls: dict[int, int] = {}

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return "instances" not in body and "messages" in body

    def content(self, index: int, piece: Json) -> Json:
        message: Json = {} if index in self._calls else {"role": "assistant"}
        earlier, calls = self._calls.get(index, 0), piece.get("tool_calls", [])
        self._calls[index] = earlier + len(calls)
        message["content"] = piece["text"] or (None if calls else "")
        if reasoning := piece.get("reasoning_content"):
            message["reasoning_content"] = reasoning
        if calls:
            numbered = [call | {"index": number} for number, call in enumerate(calls, earlier)]
            message["tool_calls"] = numbered if self.stream else calls
        logprobs = {"content": piece["logprobs"].styled(_CHAT_STYLE)} if "logprobs" in piece else None
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}
