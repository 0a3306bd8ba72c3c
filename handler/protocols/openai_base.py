"""What OpenAI's routes share: the choice of model, `n`, the refusal of what is not supported, and errors."""

import time
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import BadRequest, MarulaError, TooLarge, first_fault
from ..messages import Json, without_nulls
from ..settings import BASE_MODEL, DEFAULT_ADAPTER
from .base import Call, Codec
from .body import MAX_INSTANCES, write_body
from .predict import ASKER_FIELDS, MAX_REPEATED_BYTES

MAX_CHOICES = 128
# The model's name follows, and may hold slashes.
MODEL_ROUTE = "/v1/models/"
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class UnknownModel(MarulaError):
    status = 404
    field = "model"

    @classmethod
    def named(cls, name: str, known: list[str]) -> "UnknownModel":
        return cls(f"unknown model {name[:200]!r}; choose from: {', '.join(known)}")


class Body(BaseModel):
    """The fields that a route reads itself. The rest must be options of the task."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    # These say who is asking. A task that caches prefixes takes them as options.
    user: str = ""
    safety_identifier: str = ""
    cache_salt: str = ""


_Body = TypeVar("_Body", bound=Body)


def default_name(served: Json) -> str:
    """The name of what a request without `model` gets."""
    # An archive's name stands for all that it holds. The base's own name never stands for an adapter.
    return (
        DEFAULT_ADAPTER if DEFAULT_ADAPTER in served["adapters"] and served["base_model"] else served["model"]
    )


def model_names(served: Json) -> list[str]:
    """The values of `model` that get an answer. The default comes first."""
    if DEFAULT_ADAPTER in served["adapters"]:
        first, of_base = [default_name(served)], [BASE_MODEL, served["base_model"]]
    else:
        first, of_base = [], [served["model"]]
    names = [*first, *(of_base if served["serves_base"] else ()), *served["adapters"]]
    return list(dict.fromkeys(filter(None, names)))


class OpenAiCodec(Codec):
    # Values with which a parameter that is not supported asks for nothing. Many clients always send them.
    idle_values: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Native options that this route sets itself, and the parameter that each comes from.
    sources: ClassVar[dict[str, str]] = {}

    def read(self, shape: type[_Body], body: Json, call: Call, needs: str) -> tuple[_Body, Json]:
        """The route's own fields, and the native options that all instances get.

        `needs` is the feature that a task must have for this route.
        """
        served = call.served
        if needs not in served["features"]:
            raise BadRequest(f"this route does not suit a {served['task']} model; use /predict")
        try:
            fields = shape.model_validate(without_nulls(body))
        except ValidationError as error:
            place, reason = first_fault(error)
            raise BadRequest(reason, place) from None
        extra = fields.model_extra or {}
        options = {
            name: value for name, value in extra.items() if value not in self.idle_values.get(name, ())
        }
        for name in options:
            if name not in served["options"] or name in ("adapter", "prompt", "messages", *self.sources):
                raise BadRequest("this parameter is not supported", name)
        askers = (name for name in ASKER_FIELDS if name in served["options"])
        options |= {name: value for name in askers if (value := getattr(fields, name))}
        self.trace = call.trace
        self.created = int(time.time())
        self.model = fields.model or default_name(served)
        self.choices = fields.n
        return fields, options | self._adapter(served)

    def _adapter(self, served: Json) -> Json:
        if self.model in (BASE_MODEL, *served["adapters"]):
            return {"adapter": self.model}
        if self.model == default_name(served):
            return {}
        if self.model == served["base_model"]:
            return {"adapter": BASE_MODEL}
        if served["adapter_root"]:
            return {"adapter": self.model}
        raise UnknownModel.named(self.model, model_names(served))

    def fan_out(self, inputs: list[Json], options: Json, seed: int | None) -> None:
        """Make `n` instances of each input. With a seed, each choice gets the next one."""
        count = len(inputs) * self.choices
        size = count * len(write_body(options)) + self.choices * len(write_body(inputs))
        if count > MAX_INSTANCES or size > MAX_REPEATED_BYTES:
            raise TooLarge(
                f"the choices are over the limit of {MAX_INSTANCES}, or of {MAX_REPEATED_BYTES >> 20} MiB "
                "with the request counted once for each; lower n, or send fewer prompts"
            )
        seeds: list[Json] = [{}] * self.choices
        if seed is not None:
            seeds = [{"seed": (seed + step) % 2**64 if step else seed} for step in range(self.choices)]
        self.instances = [each | options | seeded for each in inputs for seeded in seeds]

    def explain(self, error: MarulaError) -> MarulaError:
        if not isinstance(error, BadRequest):
            return error
        field = ({"adapter": "model"} | self.sources).get(error.field or "", error.field)
        if field == "prompt" and error.index is not None and len(self.instances) > self.choices:
            field = f"prompt.{error.index // self.choices}"
        return BadRequest(error.reason, field)

    @classmethod
    def error_body(cls, error: MarulaError) -> Json:
        usual = "invalid_request_error" if error.status < 500 else "server_error"
        return {
            "error": {
                "message": str(error),
                "type": _ERROR_TYPES.get(error.status, usual),
                "param": error.field if isinstance(error, BadRequest | UnknownModel) else None,
                "code": "model_not_found" if isinstance(error, UnknownModel) else None,
            }
        }


class Models(OpenAiCodec):
    _STARTED = int(time.time())

    def __init__(self, body: Json, call: Call) -> None:
        self.instances = []
        self._names = list(dict.fromkeys([*model_names(call.served), *call.served["root_adapters"]]))

    def reply(self, results: list[Json]) -> Json:
        facts = {"object": "model", "created": self._STARTED, "owned_by": "marula"}
        return {"object": "list", "data": [{"id": name} | facts for name in self._names]}


class OneModel(Models):
    def __init__(self, body: Json, call: Call) -> None:
        super().__init__(body, call)
        name = call.route.removeprefix(MODEL_ROUTE)
        if name not in self._names and not (name == BASE_MODEL and call.served["serves_base"]):
            raise UnknownModel.named(name, self._names)
        self._names = [name]

    def reply(self, results: list[Json]) -> Json:
        entry: Json = super().reply(results)["data"][0]
        return entry
