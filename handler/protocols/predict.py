"""Vertex AI's predict format: `instances` and `parameters` in, `predictions` out."""

from collections.abc import Iterator
from typing import Any

from ..errors import BadRequest, TooLarge
from ..messages import Event, Json
from .base import Call, Codec
from .body import MAX_BODY_BYTES, MAX_INSTANCES, write_body

# Every instance gets the parameters, so a small body can stand for a huge one.
MAX_REPEATED_BYTES = 4 * MAX_BODY_BYTES
# Requests that differ in one of these share no cached prefix. Each may also stand beside `instances`.
ASKER_FIELDS = ("user", "safety_identifier", "cache_salt")


class Predict(Codec):
    def __init__(self, body: Json, call: Call) -> None:
        self.call = call
        given = listed_instances(body)
        parameters = _parameters(body, len(given))
        self.check_envelope(body)
        self.instances = []
        for index, each in enumerate(given):
            try:
                self.instances.append(self.instance(self._merged(each, parameters), index))
            except BadRequest as error:
                error.index = index
                raise

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return True

    def check_envelope(self, body: Json) -> None:
        for name in body:
            if name not in ("instances", "parameters", *ASKER_FIELDS):
                raise BadRequest("unknown field; options belong in parameters or in an instance", name)

    def instance(self, fields: Json, index: int) -> Json:
        """An instance's native options, from its own fields and the parameters."""
        return fields

    def prediction(self, result: Json, index: int) -> Any:
        return result

    def reply(self, results: list[Json]) -> Json:
        return {"predictions": [self.prediction(result, index) for index, result in enumerate(results)]}

    def chunks(self, event: Event) -> Iterator[Json]:
        if event.delta and any(event.delta.values()):
            yield {"index": event.index, "delta": event.delta}
        if event.result is not None:
            yield {"index": event.index, "prediction": self.prediction(event.result, event.index)}

    def _merged(self, given: Any, parameters: Json) -> Json:
        if not isinstance(given, str | dict):
            raise BadRequest("must be a string or an object")
        fields = parameters | ({"prompt": given} if isinstance(given, str) else given)
        stream = fields.pop("stream", None)
        if not isinstance(stream, bool | None):
            raise BadRequest("must be true or false", "stream")
        self.stream |= bool(stream)
        # Google's vLLM container calls the adapter this.
        adapter = fields.pop("dynamic-lora", None)
        if adapter and fields.setdefault("adapter", adapter) != adapter:
            raise BadRequest("give either this or adapter", "dynamic-lora")
        return fields


def listed_instances(body: Json) -> list[Any]:
    instances = body.get("instances")
    if not isinstance(instances, list) or not instances:
        raise BadRequest('give a list of at least one, such as {"instances": ["Hello"]}', "instances")
    if len(instances) > MAX_INSTANCES:
        raise TooLarge(
            f"{len(instances)} instances are over the limit of {MAX_INSTANCES}; send them in parts"
        )
    return instances


def _parameters(body: Json, repeats: int) -> Json:
    parameters = body.get("parameters")
    if not isinstance(parameters, dict | None):
        raise BadRequest("must be an object", "parameters")
    parameters = {name: body[name] for name in ASKER_FIELDS if name in body} | (parameters or {})
    if repeats * len(write_body(parameters)) > MAX_REPEATED_BYTES:
        raise TooLarge(
            f"the parameters, counted once for each instance, are over {MAX_REPEATED_BYTES >> 20} MiB; "
            "send fewer instances"
        )
    return parameters
