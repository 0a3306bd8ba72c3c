"""The options of the tasks that write text."""

import hashlib
import json
import secrets
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from .base import Options

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20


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


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str
    name: str | None = None


class TextGenerationOptions(DecodingOptions):
    prompt: str | None = None
    messages: list[Message] | None = Field(None, min_length=1)
    # A cap on prompt and answer together, cut to the context. `max_tokens` wins over it.
    max_length: int | None = Field(None, ge=1)
    json_schema: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either prompt or messages")
        return self
