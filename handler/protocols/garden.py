"""The dialect of Google's Model Garden PEFT container: its request defaults and its reply shapes."""

from typing import Any

from ..errors import BadRequest
from ..messages import Json, without_nulls
from .base import Call
from .predict import Predict

GARDEN_ROUTE = "/predictions/peft_serving"
# These tables are keyed by the task's output.
_DEFAULTS: dict[str, Json] = {
    "text": {"temperature": 1.0, "top_p": 1.0, "top_k": 10, "max_length": 200},
    "image": {"steps": 25, "format": "jpeg"},
}
_ANSWER_FIELDS = {"label": "index", "image": "image"}


class Garden(Predict):
    """As in that container, a field that the task does not know is ignored."""

    def __init__(self, body: Json, call: Call) -> None:
        self._output = call.served["output"]
        self._raw: set[int] = set()
        super().__init__(body, call)

    @classmethod
    def recognises(cls, body: Json, call: Call) -> bool:
        return call.garden or call.route == GARDEN_ROUTE

    def check_envelope(self, body: Json) -> None:
        pass

    def instance(self, fields: Json, index: int) -> Json:
        raw = fields.get("raw_response")
        if not isinstance(raw, bool | None):
            raise BadRequest("must be true or false", "raw_response")
        if raw:
            self._raw.add(index)
        options = _DEFAULTS.get(self._output, {}) | without_nulls(fields)
        return {name: value for name, value in options.items() if name in self.call.served["options"]}

    def prediction(self, result: Json, index: int) -> Any:
        if self._output in _ANSWER_FIELDS:
            return result.get(_ANSWER_FIELDS[self._output], result)
        # The dialect has no words for a call.
        if "text" not in result or "tool_calls" in result:
            return result
        prompt = self.instances[index].get("prompt")
        if index in self._raw or not isinstance(prompt, str):
            return result["text"]
        output = result["text"].strip("\n")
        return f"Prompt:\n{prompt.strip()}\nOutput:\n{output}"
