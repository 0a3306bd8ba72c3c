"""Checking one instance of a request against its task's options."""

import json

from pydantic import ValidationError

from ..errors import BadRequest, first_fault
from ..messages import Json
from ..tasks.base import Options

_MAX_SHOWN = 100


def shown(text: object) -> str:
    """A client's own word, short and printable, for a message."""
    return repr(str(text)[:_MAX_SHOWN])[1:-1]


def check_instance(options_type: type[Options], instance: Json) -> Options:
    if not isinstance(instance, dict):
        raise BadRequest("it must be an object")
    for name, value in instance.items():
        try:
            json.dumps([name, value], ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise BadRequest("it holds half of a surrogate pair, which is not text", shown(name)) from None
    try:
        options = options_type.model_validate(instance)
    except ValidationError as error:
        place, reason = first_fault(error)
        raise BadRequest(reason, shown(place) or None) from None
    for name, value in instance.items():
        # Strict validation would refuse this too, but also the 50.0 that Vertex's SDK sends for 50.
        if isinstance(value, bool) and type(getattr(options, name, None)) in (int, float):
            raise BadRequest("Input should be a number, not a boolean", name)
    return options
