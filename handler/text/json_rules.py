"""Lark rules for JSON values.

llguidance's `%json` rounds an integer constant to a float. So the objects and arrays that lead to such a
constant are spelled out here, and all that lies beside them is left to `%json`.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from ..messages import Json
from .schemas import InexactConstant, branches, enforceable

DEFINITIONS = ("$defs", "definitions")
NOTES = {"$schema", "examples", *DEFINITIONS}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_ARRAY = {"type", "items", "minItems", "maxItems"}
_TYPES: dict[str, tuple[type, ...]] = {
    "integer": (int,),
    "number": (int, float),
    "string": (str,),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
# This also ends a schema that refers to itself.
_MOST_SPELLED = 64
# `branches` reads oneOf as anyOf, which allows more. A part of a schema keeps only its definitions.
_UNSPELLABLE = re.compile(r'"oneOf"|"\$ref": "(?!#/(\$defs|definitions)/)')

# Adds a rule with this body to the grammar, and returns its name.
AddRule = Callable[[str], str]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def is_plain_object(schema: Json) -> bool:
    properties, required = schema.get("properties", {}), schema.get("required", [])
    return (
        schema.get("type") == "object"
        and not schema.keys() - _OBJECT - NOTES
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(name, str) and name in properties for name in required)
    )


def braced(members: list[tuple[str, bool]], comma: str, rule: AddRule) -> str:
    """An object of these members in their order, each with whether it is required."""
    # `rest` is what may follow a member, and `any_first` has no comma before it.
    rest, any_first = "", '""'
    for member, required in reversed(members):
        any_first = rule(f"{member} {rest}" if required else f"{member} {rest} | {any_first}")
        rest = rule(f"({quoted(comma)} {member}){'' if required else '?'} {rest}")
    return f'"{{" {any_first} "}}"'


class JsonRules:
    """For the parts of the schema `root`."""

    def __init__(self, root: Json, field: str, rule: AddRule) -> None:
        self._root, self._field, self._rule = root, field, rule
        self._spelled = 0

    def value(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return self._rule(f"%json {json.dumps({'allOf': [schema]})}")
        text = json.dumps(schema)
        shared = {key: self._root[key] for key in DEFINITIONS if key in self._root and "$ref" in text}
        try:
            return self._rule(f"%json {enforceable(schema | shared, self._field)}")
        except InexactConstant:
            self._spelled += 1
            if self._spelled > _MOST_SPELLED or _UNSPELLABLE.search(text + json.dumps(shared)):
                raise
            bare = {key: each for key, each in schema.items() if key not in NOTES}
            forms = [self._spell(each, is_whole=each == bare) for each in branches(bare, self._root)]
            if None in forms or not any(forms):
                raise
            return self._rule(" | ".join(filter(None, forms)))

    def _spell(self, schema: Json, is_whole: bool) -> str | None:
        """Empty if no value fits, and None if the schema has a keyword that is not handled here."""
        keywords = schema.keys() - NOTES - {"format"}
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = schema["enum"] if "enum" in schema else [schema["const"]]
            types = _TYPES.get(str(schema.get("type")))
            if not isinstance(values, list) or ("type" in schema and not types):
                return None
            fitting = [each for each in values if not types or type(each) in types]
            return " | ".join(quoted(json.dumps(each, ensure_ascii=False)) for each in fitting)
        if "properties" in schema and is_plain_object({"type": "object"} | schema):
            members = [
                (f"{quoted(quoted(name) + ': ')} {self.value(each)}", name in schema.get("required", ()))
                for name, each in schema["properties"].items()
            ]
            return braced(members, ", ", self._rule)
        if schema.get("type") == "array" and "items" in schema and keywords <= _ARRAY:
            return self._array(schema)
        return None if is_whole else self.value(schema)

    def _array(self, schema: Json) -> str | None:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if not (isinstance(least, int | float) and isinstance(most, int | float | None)):
            return None
        if most is not None and most < max(least, 1):
            return "" if least else '"[]"'
        item, further = self.value(schema["items"]), "" if most is None else int(most) - 1
        repeated = "" if further == 0 else f'(", " {item}){{{max(int(least) - 1, 0)},{further}}}'
        return f'"[" ({item} {repeated}){"" if least else "?"} "]"'
