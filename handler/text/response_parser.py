"""Dividing an answer into reasoning, text and tool calls as it arrives, with transformers' parser."""

import ast
import contextlib
import json
import uuid
from collections.abc import Collection

import regex
from transformers.utils.chat_parsing import ResponseParser, parse_response

from ..messages import Json
from .schemas import branches

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_CALLS = "tool_calls"
# Content in these syntaxes shows by itself whether it is complete.
_SELF_DELIMITING = ("json", "python-call-list")
_BETWEEN_TAGS = regex.compile(r"(?:[\s,]|</[\w:]+>)*")


class ResponseSyntax:
    """A `response_template`, taken apart so that a malformed call cannot break the parser or get lost.

    `regions` only cuts the text, and leaves each call as it was written. `read_calls` then parses that.
    """

    def __init__(self, template: Json, special_tokens: Collection[str] = ()) -> None:
        fields = template["fields"]
        self._calls = fields.get(_CALLS)
        regions = {name: _region(field, raw=name == _CALLS) for name, field in fields.items()}
        self.regions = {name: value for name, value in template.items() if name.startswith("start_anchor")}
        self.regions["fields"] = regions
        # The special tokens that the parser must see, though they are no part of any text.
        written = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        self.markers = frozenset(token for token in special_tokens if token in written)

    @property
    def reads_calls(self) -> bool:
        return self._calls is not None

    def read_calls(self, opening: str, body: str, closing: str, tools: list[Json]) -> list[Json]:
        """The calls in one region, or none if any is malformed or names a tool that is not on offer."""
        assert self._calls
        field = self._calls | {"repeats": False}
        if not closing and field.get("content") not in _SELF_DELIMITING:
            return []
        # The parser passes over whatever stands between the tags.
        tags = field.get("content_args", {}).get("tag_pattern")
        if tags and not _BETWEEN_TAGS.fullmatch(regex.sub(tags, "", body, flags=regex.DOTALL)):
            return []
        template = {"start_anchor_pattern": r"\A", "fields": {_CALLS: field}}
        try:
            types = {
                tool["function"]["name"]: _argument_types(tool["function"])
                for tool in tools
                if tool["function"]["name"] in opening + body
            }
            typed = [{"name": name, "parameters": {"properties": each}} for name, each in types.items()]
            found = parse_response(opening + body + closing, template, prefix="", tools=typed)[_CALLS]
            functions = [each["function"] for each in (found if isinstance(found, list) else [found])]
            return [_call(function, types[function["name"]]) for function in functions]
        except (ValueError, KeyError, TypeError, RecursionError):
            return []


def _region(field: Json, raw: bool) -> Json:
    """The field's delimiters, around plain text."""
    region: Json = {"content_args": {"strip": False}, "transform": "{content}"}
    if not raw:
        return region | {name: value for name, value in field.items() if name.startswith(("open", "close"))}
    region["transform"] = ["{_opening}", "{content}", "{_closing}"]
    region["open_pattern"] = f"(?P<_opening>{_pattern(field, 'open')})(?P<_closing>)"
    if closing := _pattern(field, "close"):
        region["close_pattern"] = f"(?P<_closing>{closing})"
    return region


def _pattern(field: Json, side: str) -> str:
    literals = field.get(side, [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{side}_pattern") or "|".join(map(regex.escape, literals))


def _call(function: Json, types: Json) -> Json:
    # Under any other key, the arguments would be lost.
    missing: Json | None = None if function.keys() - {"name", "type", "id"} else {}
    arguments = function.get("arguments", function.get("parameters", missing))
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise TypeError("the arguments are not an object")
    for name, value in arguments.items():
        kinds = {branch.get("type") for branch in types.get(name, {}).get("anyOf", ())}
        if isinstance(value, str) and kinds and kinds <= {"array", "object", "null"}:
            # Some templates write these as Python does.
            with contextlib.suppress(ValueError, SyntaxError, MemoryError):
                arguments[name] = ast.literal_eval(value)
    # Encoding refuses half of a surrogate pair, which JSON's escapes can spell.
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode().decode()
    named = {"name": function["name"], "arguments": text}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": named}


def _argument_types(function: Json) -> Json:
    """transformers types an argument by its schema, and does not follow references."""
    parameters = function.get("parameters") or {}
    given = parameters.get("properties")
    return {
        name: {"anyOf": branches(schema, parameters)}
        for name, schema in (given.items() if isinstance(given, dict) else ())
    }


class _Trimmed:
    """Text of one kind. White space beside a marker belongs to the format, so the last of it is held back."""

    def __init__(self) -> None:
        self.pieces: list[str] = []
        self.held = ""
        self.after_marker = False

    def push(self, text: str) -> None:
        if self.after_marker:
            text = text.lstrip()
        if kept := text.rstrip():
            self.pieces.append(self.held + kept if self.pieces or not self.after_marker else kept)
            self.held, self.after_marker = text[len(kept) :], False
        else:
            self.held += text


class AnswerParser:
    """However the text is cut into pieces, the parts come out the same.

    `prefix` is what the prompt has already written of the answer. With `one_call`, the first call ends it.
    """

    def __init__(
        self, syntax: ResponseSyntax, prefix: str, tools: list[Json], one_call: bool = False
    ) -> None:
        self.markers, self.one_call = syntax.markers, one_call
        self._syntax, self._tools = syntax, tools
        self._parser = ResponseParser(syntax.regions, prefix)
        self._text, self._reasoning = _Trimmed(), _Trimmed()
        self._reasoning.after_marker = not any(
            event["type"] == "region_chunk" and event["text"].strip() for event in self._parser.initial_events
        )
        self.text, self.reasoning = self._text.pieces, self._reasoning.pieces
        self.calls: list[Json] = []

    @property
    def ended(self) -> bool:
        return self.one_call and bool(self.calls)

    def feed(self, text: str) -> None:
        self._take(self._parser.feed(text))

    def finish(self, stop_token: str = "") -> None:
        """`stop_token` is the text of the token that ended the answer, which may also close a call."""
        ending = stop_token if stop_token in self.markers else ""
        self._take(self._parser.feed(ending) + self._parser.finalize()[1], ending)
        if not self._text.after_marker and self._text.held:
            self.text.append(self._text.held)

    def _take(self, events: list[Json], ending: str = "") -> None:
        for event in events:
            kind, field = event["type"], event["field"]
            if self.ended:
                return
            if field == _CALLS:
                if kind == "region_close":
                    opening, body, closing = event["value"]
                    self._take_calls(opening, body, closing, ending)
            elif kind == "region_chunk":
                part = self._reasoning if field in _REASONING_FIELDS else self._text
                part.push(event["text"].removesuffix(ending))
            elif kind == "region_close" and field in _REASONING_FIELDS:
                self._text.after_marker = True

    def _take_calls(self, opening: str, body: str, closing: str, ending: str) -> None:
        body = body.removesuffix(ending)
        if calls := self._syntax.read_calls(opening, body, closing, self._tools):
            self.calls += calls[:1] if self.one_call else calls
            self._text.after_marker = True
        else:
            self._text.push(opening + body + closing.removesuffix(ending))
