"""OpenAI's embeddings, and reranking in the form that Cohere, Jina and vLLM share."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from ..errors import BadRequest, MarulaError
from ..messages import Json
from .base import Call
from .openai_base import Body, OpenAiCodec


class _ListCodec(OpenAiCodec):
    """Each element of one field of the body is an instance."""

    listed: ClassVar[str]

    def explain(self, error: MarulaError) -> MarulaError:
        if isinstance(error, BadRequest) and (error.field or "").partition(".")[0] in ("prompt", "token_ids"):
            return BadRequest(error.reason, f"{self.listed}.{error.index or 0}")
        return super().explain(error)


class _EmbeddingsBody(Body):
    n: Literal[1] = 1
    input: Any


class Embeddings(_ListCodec):
    listed = "input"
    sources: ClassVar = {"token_ids": "input"}

    def __init__(self, body: Json, call: Call) -> None:
        fields, options = self.read(_EmbeddingsBody, body, call, needs="embeddings")
        given = fields.input
        inputs = [given] if isinstance(given, str) or _is_token_ids(given) else given
        if not (isinstance(inputs, list) and inputs):
            raise BadRequest("give a text, a list of token ids, or a list of at least one of either", "input")
        for index, each in enumerate(inputs):
            if not (isinstance(each, str) or _is_token_ids(each)):
                raise BadRequest("must be a text or a list of token ids", f"input.{index}")
        self.fan_out(
            [{"prompt" if isinstance(each, str) else "token_ids": each} for each in inputs], options, None
        )

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return "instances" not in body and "input" in body and "embeddings" in call.served["features"]

    def reply(self, results: list[Json]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": result["embedding"]}
            for index, result in enumerate(results)
        ]
        tokens = sum(result["prompt_tokens"] for result in results)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "model": self.model, "data": data, "usage": usage}


def _is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) in (int, float) for each in value)


class _RerankBody(Body):
    n: Literal[1] = 1
    query: str
    documents: list[Any] = Field(min_length=1)
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = False


class Rerank(_ListCodec):
    listed = "documents"

    def __init__(self, body: Json, call: Call) -> None:
        if call.served["output"] == "label" and "rerank" not in call.served["features"]:
            raise BadRequest("reranking needs a classifier with one output, and this one has several")
        self._fields, options = self.read(_RerankBody, body, call, needs="rerank")
        texts = [each.get("text") if isinstance(each, dict) else each for each in self._fields.documents]
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise BadRequest('must be a text, or an object with "text"', f"documents.{index}")
        self._id = call.id
        self.fan_out([{"prompt": text} for text in texts], options | {"query": self._fields.query}, None)

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return "instances" not in body and {"query", "documents"} <= body.keys()

    def reply(self, results: list[Json]) -> Json:
        order = sorted(range(len(results)), key=lambda index: -results[index]["relevance_score"])
        ranked = [{"index": index} | results[index] for index in order[: self._fields.top_n]]
        for each in ranked if self._fields.return_documents else ():
            each["document"] = {"text": self.instances[each["index"]]["prompt"]}
        return {"id": self._id, "model": self.model, "results": ranked}
