"""A prompt's or a chat's tokens, in the form of vLLM's route."""

from typing import Any, ClassVar, Literal

from ..messages import Json, without_nulls
from .base import Call
from .openai_base import Body, OpenAiCodec


class _TokenizeBody(Body):
    n: Literal[1] = 1
    prompt: str | None = None
    messages: list[Any] | None = None


class Tokenize(OpenAiCodec):
    idle_values: ClassVar = {"return_token_strs": (False,)}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_TokenizeBody, body, call, needs="chat")
        given = without_nulls({"prompt": fields.prompt, "messages": fields.messages})
        self.instances = [given | options | {"tokenize": True}]
        self._context = call.served["context_length"]

    def reply(self, results: list[Json]) -> Json:
        tokens = results[0]["tokens"]
        return {"count": len(tokens), "max_model_len": self._context, "tokens": tokens}
