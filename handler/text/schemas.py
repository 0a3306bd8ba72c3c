"""Takes a JSON schema apart, and fits it to what llguidance enforces exactly or refuses it."""

import json
import math
from typing import Any

from ..errors import BadRequest
from ..messages import Json

MAX_SCHEMA_BYTES = 256 * 1024
# llguidance compiles by recursion. A path through the `$ref`s passes each of these once at most.
MAX_LINKED_SUBSCHEMAS = 3000
# Compiling takes time with the square of an object's optional properties.
MAX_PROPERTIES = 6000

# With free white space, a model may write nothing else until its tokens run out.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# llguidance reads each number as a float, and works out ranges in 64-bit integers.
_LARGEST_BOUND = 9 * 10**18
# For each bound, the direction in which the allowed values lie.
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}
_NAMED_SUBSCHEMAS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
# `x-guidance` holds llguidance's own options, some of which switch checks off.
_DROPPED = ("default", "examples", "x-guidance")
# A part of a schema with more choices or keywords is left whole, or references could multiply the work.
_MOST_BRANCHES = 16


class InexactConstant(BadRequest):
    """The schema is within every limit, but has an integer constant that llguidance would round."""


def enforceable(schema: dict[str, Any], field: str = "json_schema") -> str:
    """The JSON text to give llguidance, also after `%json` in Lark. What it allows, `schema` allows."""
    if (size := len(json.dumps(schema))) > MAX_SCHEMA_BYTES:
        raise BadRequest(f"it has {size:,} bytes, and the limit is {MAX_SCHEMA_BYTES:,}", field)
    fitting = _Fitting(field)
    fitted = fitting.subschema(schema)
    if fitting.inexact is not None:
        reason = f"the constant {fitting.inexact!s:.40} cannot be enforced exactly there; make it a string"
        raise InexactConstant(reason, field)
    return json.dumps(fitted | {"x-guidance": _SPACING})


def branches(schema: Any, root: Json, depth: int = 4) -> list[Json]:
    """The schemas of which a value must match one, with local references followed and types listed apart."""
    if not isinstance(schema, dict):
        return [{}]
    if len(schema) > _MOST_BRANCHES:
        return [schema]
    rest = {key: value for key, value in schema.items() if key not in ("title", "description", "default")}
    if depth and list(rest) == ["$ref"] and str(rest["$ref"]).startswith("#/"):
        target: Any = root
        for step in rest["$ref"].split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return branches(target, root, depth - 1) if target is not None else [rest]
    choices = rest.get("anyOf", rest.get("oneOf"))
    if depth and len(rest) == 1 and isinstance(choices, list) and len(choices) <= _MOST_BRANCHES:
        return [branch for choice in choices for branch in branches(choice, root, min(depth - 1, 1))]
    kinds = rest.get("type")
    return (
        [rest | {"type": kind} for kind in kinds]
        if isinstance(kinds, list) and len(kinds) <= _MOST_BRANCHES
        else [rest]
    )


class _Fitting:
    def __init__(self, field: str) -> None:
        self._field = field
        self._linked = self._properties = 0
        self.inexact: int | None = None

    def subschema(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self.subschema(each) for each in node]
        if not isinstance(node, dict):
            # Vertex's SDK sends every number as a float, and llguidance wants `minItems` to be an integer.
            return int(node) if isinstance(node, float) and node.is_integer() and abs(node) < 2**63 else node
        before = self._linked
        fitted = {key: self._value(key, value) for key, value in node.items() if key not in _DROPPED}
        for keyword, inward in _BOUNDS.items():
            # Left open, the range would be worked out up to the next power of ten, which overflows.
            if isinstance(bound := fitted.get(keyword), int | float) and bound * inward >= 10**18:
                fitted.setdefault("maximum" if inward > 0 else "minimum", inward * _LARGEST_BOUND)
        self._linked += "$ref" in node or self._linked > before
        if self._linked > MAX_LINKED_SUBSCHEMAS:
            raise self._refusal(f"more than {MAX_LINKED_SUBSCHEMAS:,} of its parts are or contain a $ref")
        return fitted

    def _value(self, keyword: str, value: Any) -> Any:
        if keyword in ("const", "enum"):
            return self._constant(value)
        if keyword in _BOUNDS and type(value) in (int, float):
            return self._bound(keyword, value)
        if keyword not in _NAMED_SUBSCHEMAS or not isinstance(value, dict):
            return self.subschema(value)
        if keyword == "properties":
            self._count_properties(len(value))
        return {name: self.subschema(each) for name, each in value.items()}

    def _constant(self, value: Any) -> Any:
        if isinstance(value, dict):
            self._count_properties(len(value))
        for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            self._constant(each)
        if isinstance(value, int) and (abs(value) >= 2**63 or float(value) != value):
            self.inexact = value
        return value

    def _bound(self, keyword: str, bound: float) -> float:
        """A bound that a float cannot hold exactly moves inward, so that it allows less and never more."""
        inward = _BOUNDS[keyword]
        if abs(bound) < 2**53:
            return bound
        if abs(bound) > _LARGEST_BOUND:
            if (bound > 0) == (inward > 0):
                raise self._refusal(f"its {keyword} leaves no number within ±{_LARGEST_BOUND:.0e}")
            return -inward * _LARGEST_BOUND
        nearest = float(bound)
        slack = (int(nearest) - int(bound)) * inward
        if slack < 0 or (slack == 0 and keyword.startswith("exclusive")):
            nearest = math.nextafter(nearest, inward * math.inf)
        return int(nearest)

    def _count_properties(self, count: int) -> None:
        self._properties += count
        if self._properties > MAX_PROPERTIES:
            raise self._refusal(f"it has more than {MAX_PROPERTIES:,} properties")

    def _refusal(self, reason: str) -> BadRequest:
        return BadRequest(reason, self._field)
