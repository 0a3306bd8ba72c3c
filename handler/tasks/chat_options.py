"""Messages and tools, as OpenAI's clients send them."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_serializer,
    model_validator,
)

from ..messages import without_nulls

MAX_TOOLS = 512


class _Lenient(BaseModel):
    """Clients send earlier replies back with empty fields, and with fields of their own."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return without_nulls(given) if isinstance(given, dict) else given


class ImageUrl(_Lenient):
    url: str


def _as_object(url: Any) -> Any:
    return {"url": url} if isinstance(url, str) else url


class ContentPart(_Lenient):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: Annotated[ImageUrl | None, BeforeValidator(_as_object)] = None

    @model_validator(mode="after")
    def _holds_its_type(self) -> Self:
        if self.type not in self.model_fields_set:
            raise ValueError(f"it needs {self.type}")
        if self.text and self.image_url:
            raise ValueError("give a text and an image a part each")
        return self

    @model_serializer
    def _for_template(self) -> dict[str, str]:
        return {"type": "image"} if self.image_url else {"type": "text", "text": self.text}


def _parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return list(map(_part, content)) if isinstance(content, list) else content


def _part(part: Any) -> Any:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    if kind not in ("text", "image_url"):
        raise ValueError("only parts of the types text and image_url are supported")
    return part


def _decoded(arguments: Any) -> Any:
    """OpenAI's API has a call's arguments as JSON text, and chat templates have them as an object."""
    return json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments


class FunctionCall(_Lenient):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded)] = {}


class ToolCall(_Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(_Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[ContentPart], BeforeValidator(_parts)] = []
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning", "thinking")
    )
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _loses_nothing(cls, given: Any) -> Any:
        """Unknown fields are ignored, so those that hold the message itself are checked for here."""
        if isinstance(given, dict):
            if given.get("content") is None and given.get("role") != "assistant":
                raise ValueError("it needs content")
            for name in ("audio", "function_call", "images"):
                if given.get(name):
                    raise ValueError(f"{name} is not supported in a message")
        return given


class Function(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    name: str = Field(pattern=r"^[\w.-]+$", max_length=128)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Lenient):
    type: Literal["function"]
    function: Function

    def for_template(self) -> dict[str, Any]:
        """Some templates fail on a tool that has no description or no parameters."""
        function = self.function
        parameters = function.parameters or {"type": "object", "properties": {}}
        described = {
            "name": function.name,
            "description": function.description or "",
            "parameters": parameters,
        }
        return {"type": "function", "function": described}


class _Name(_Lenient):
    name: str


class NamedTool(_Lenient):
    type: Literal["function"]
    function: _Name
