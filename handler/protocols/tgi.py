"""Instances as Text Generation Inference takes them on Vertex AI: `inputs` and `parameters`."""

from typing import Any

from ..errors import BadRequest, MarulaError
from ..messages import Json
from .base import Call
from .predict import Predict

_NATIVE_NAMES = {"inputs": "prompt", "max_new_tokens": "max_tokens", "adapter_id": "adapter"}
_TGI_NAMES = {native: name for name, native in _NATIVE_NAMES.items()} | {"json_schema": "grammar"}
# Values with which a parameter that is not supported asks for nothing.
_IDLE = {
    "best_of": 1,
    "decoder_input_details": False,
    "details": False,
    "top_n_tokens": 0,
    "watermark": False,
}
_PLAIN_SAMPLING = {"temperature": 1, "top_k": 0, "top_p": 1}


class Tgi(Predict):
    """Each prediction is the bare text."""

    def __init__(self, body: Json, call: Call) -> None:
        self._echoed: set[int] = set()
        super().__init__(body, call)

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        given = body.get("instances")
        return isinstance(given, list) and any(
            isinstance(each, dict) and "inputs" in each and "prompt" not in each for each in given
        )

    def instance(self, fields: Json, index: int) -> Json:
        own = fields.pop("parameters", None)
        if not isinstance(own, dict | None):
            raise BadRequest("must be an object", "parameters")
        given = {
            name: value
            for name, value in (fields | (own or {})).items()
            if value not in (None, _IDLE.get(name))
        }
        if "inputs" not in given:
            raise BadRequest("every instance needs it, if one has it", "inputs")
        if not isinstance(given["inputs"], str):
            raise BadRequest("must be a string", "inputs")
        for name, native in _NATIVE_NAMES.items():
            if name in given and native in given:
                raise BadRequest(f"give only one of {name} and {native}", name)
        options = {_NATIVE_NAMES.get(name, name): value for name, value in given.items()}
        if _flag(options, "return_full_text"):
            self._echoed.add(index)
        if "grammar" in options:
            options["json_schema"] = _schema(options.pop("grammar"))
        if self.call.served["output"] != "text":
            return options
        # TGI is greedy unless it is told to sample, or is given an option that only sampling has a use for.
        shaped = any(options.get(name, plain) != plain for name, plain in _PLAIN_SAMPLING.items())
        return (
            _PLAIN_SAMPLING | options
            if _flag(options, "do_sample") or shaped
            else options | {"temperature": 0}
        )

    def prediction(self, result: Json, index: int) -> Any:
        if "text" not in result:
            return result
        return (self.instances[index]["prompt"] if index in self._echoed else "") + result["text"]

    def explain(self, error: MarulaError) -> MarulaError:
        if isinstance(error, BadRequest) and error.field:
            error.field = _TGI_NAMES.get(error.field, error.field)
        return error


def _flag(options: Json, name: str) -> bool:
    value = options.pop(name, False)
    if not isinstance(value, bool):
        raise BadRequest("must be true or false", name)
    return value


def _schema(grammar: Any) -> Any:
    if (
        not isinstance(grammar, dict)
        or grammar.get("type") != "json"
        or not isinstance(grammar.get("value"), dict)
    ):
        raise BadRequest('only {"type": "json", "value": SCHEMA} is supported', "grammar")
    return grammar["value"]
