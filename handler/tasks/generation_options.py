"""The options of the tasks that write text."""

import contextlib
import hashlib
import inspect
import json
import secrets
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator
from transformers import PreTrainedTokenizerBase

from .base import Options
from .chat_options import MAX_TOOLS, Message, NamedTool, Tool

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_LISTED_TOKENS = 1024
# Passed on to transformers, these would be its options, and not variables of the template.
_RESERVED_VARIABLES = {
    *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters,
    *("messages", "conversations"),
}
_Token = Annotated[int, Field(ge=0)]


class DecodingOptions(Options):
    """An option that is None takes the value in the model's generation_config.json."""

    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    # 0 and -1 both switch it off: clients of transformers send the one, and those of vLLM the other.
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]] = Field(
        [], max_length=MAX_STOP_STRINGS
    )
    ignore_eos: bool = False
    # Report each token's log-probability, and this many of the likeliest tokens beside it.
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    # Who is asking. A quick first token would tell one end user what another has sent.
    user: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    def salt(self, prefix_caching: bool) -> bytes:
        """The sequence's `cache_salt`: only sequences with the same one share cached prefixes."""
        if not prefix_caching:
            return secrets.token_bytes(16)
        asker = [self.user or "", self.safety_identifier or "", self.cache_salt or ""]
        return hashlib.sha256(json.dumps(asker).encode()).digest()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [] if stop is None else [stop] if isinstance(stop, str) else stop


class TextGenerationOptions(DecodingOptions):
    prompt: str | list[_Token] | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    # With `echo`, 0 gives the prompt alone.
    max_tokens: int | None = Field(None, ge=0)
    # A cap on prompt and answer together, cut to the context. `max_tokens` wins over it.
    max_length: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    json_schema: dict[str, Any] | None = None
    stop_token_ids: list[_Token] = Field([], max_length=MAX_LISTED_TOKENS)
    logit_bias: dict[_Token, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_LISTED_TOKENS
    )
    add_special_tokens: bool | None = None
    skip_special_tokens: bool = True
    echo: bool = False
    # With `echo` and `logprobs`: the first prompt token to score. Those before it may come from the cache.
    logprobs_from: int = Field(0, ge=0)
    # Give the prompt's tokens, and no answer.
    tokenize: bool = False
    # Also count cached and reasoning tokens. It is optional, as the cached count varies between requests.
    usage_details: bool = False

    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field({})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def image_sources(self) -> dict[str, str]:
        """The URL of each image, by its field."""
        return {
            f"messages.{turn}.content.{number}.image_url": part.image_url.url
            for turn, message in enumerate(self.messages or ())
            for number, part in enumerate(message.content)
            if part.image_url
        }

    @property
    def has_media(self) -> bool:
        return bool(self.image_sources)

    @property
    def named_tool(self) -> str | None:
        return self.tool_choice.function.name if isinstance(self.tool_choice, NamedTool) else None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def continued_text(self) -> str | None:
        """The text of the last message, if the answer goes on with it."""
        if not (self.continue_final_message and self.messages):
            return None
        return "".join(part.text for part in self.messages[-1].content)

    @field_validator("prompt", mode="wrap")
    @classmethod
    def _text_or_tokens(cls, prompt: Any, validate: Callable[[Any], Any]) -> Any:
        if not (isinstance(prompt, list) and {str, bool} & set(map(type, prompt))):
            with contextlib.suppress(ValueError):
                return validate(prompt)
        raise ValueError("give a string, or a list of token ids")

    @field_validator("tools")
    @classmethod
    def _distinct(cls, tools: list[Tool]) -> list[Tool]:
        if len({tool.function.name for tool in tools}) < len(tools):
            raise ValueError("two of them have the same name")
        return tools

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _among_the_tools(cls, given: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        try:
            choice = validate(given)
        except ValueError:
            raise ValueError('give "auto", "none", "required" or a function by its name') from None
        names = [tool.function.name for tool in info.data.get("tools", ())]
        if choice == "required" and not names:
            raise ValueError("it needs tools")
        if isinstance(choice, NamedTool) and choice.function.name not in names:
            raise ValueError("it names a function that is not among the tools")
        return choice

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, variables: dict[str, Any]) -> dict[str, Any]:
        if reserved := sorted(variables.keys() & _RESERVED_VARIABLES):
            raise ValueError(f"{reserved[0]} cannot be set here")
        return variables

    @field_validator(
        "tools", "reasoning_effort", "chat_template_kwargs", "continue_final_message", "echo", mode="after"
    )
    @classmethod
    def _suits_the_input(cls, value: Any, info: ValidationInfo) -> Any:
        needed = "prompt" if info.field_name == "echo" else "messages"
        if value and info.data.get(needed, True) is None:
            raise ValueError(f"it goes only with {needed}")
        return value

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self
