"""A Lark grammar for a whole chat answer: free reasoning, then calls or text that follows a schema."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ..errors import BadRequest
from ..messages import Json
from .chat_format import Thinking
from .json_rules import NOTES, JsonRules, braced, is_plain_object, quoted
from .response_formats import NAME, CallSyntax, ReasoningFormat, Tags
from .schemas import InexactConstant, branches, enforceable

# Bounded, or a model may write nothing else until its tokens run out.
_GAP = r"/[ \n]{1,2}/?"
_TEXT = "/(?s:.+)/?"
_GEMMA_QUOTE = '<|"|>'
# Past these, arguments are written as plain JSON, which Gemma's parser also reads.
_GEMMA_DEPTH, _GEMMA_PROPERTIES = 4, 32
# llguidance's lexer gives up at about 200 of them. Past this, the format's trigger begins a call.
_MOST_HEADERS = 64
MAX_GRAMMAR_BYTES = 2**20
_STRING = {"type", "minLength", "maxLength", "pattern"}


class AnswerGrammar:
    """`special_tokens` are those that a grammar cannot match by their text."""

    def __init__(self, special_tokens: Mapping[str, int], reasoning: ReasoningFormat | None) -> None:
        self._special, self._reasoning = special_tokens, reasoning
        self._rules: dict[str, str] = {}
        self._size = 0

    def lark(self, thinking: Thinking, answers: list[str]) -> str:
        """The grammar of an answer that is any one of `answers`."""
        start = f"({' | '.join(answers)})"
        if self._reasoning and thinking != "closed":
            thought = f"{self._until(self._reasoning.closing)} {'' if self._header else _GAP}"
            opening = self._literal(self._reasoning.opening)
            start = f"{thought} {start}" if thinking == "open" else f"({opening} {thought})? {start}"
        return "\n".join([f"start: {start}", *(name + rule for rule, name in self._rules.items())])

    @property
    def _header(self) -> str:
        return self._reasoning.answer_opening if self._reasoning else ""

    def json_answer(self, schema: Json) -> str:
        return f"{self._literal(self._header)} {JsonRules(schema, 'json_schema', self._rule).value(schema)}"

    def text_answer(self) -> str:
        return f"{self._literal(self._header)} {_TEXT}"

    def calls(self, syntax: CallSyntax, parameters: Mapping[str, Json], many: bool, after_text: bool) -> str:
        """One call, or `many`, of the functions that have these parameters."""
        if after_text and syntax.header_pattern and len(parameters) <= _MOST_HEADERS:
            return self._call_within_text(syntax, parameters)
        forms = [
            f"{self._literal(syntax.opening, name)} {self._arguments(syntax, schema)}"
            for name, schema in parameters.items()
        ]
        call = self._rule(f"({' | '.join(forms)}) {self._literal(syntax.closing)}")
        trigger = self._literal(syntax.trigger)
        first = self._until(syntax.trigger) if after_text and not self._header else trigger
        if syntax.listed:
            more = f'(", " {call})*' if many else ""
            return f'{first} {_GAP} "[" {call} {more} "]"'
        more = f"({_GAP} {trigger} {_GAP} {call})*" if many else ""
        return f"{first} {_GAP} {call} {more}"

    def _call_within_text(self, syntax: CallSyntax, parameters: Mapping[str, Json]) -> str:
        """Only a whole header with a function's name begins it, so that other JSON stays text."""
        forms = []
        for name, schema in parameters.items():
            header = syntax.header_pattern.replace(NAME, name.replace(".", r"\."))
            text = self._rule(f"/(?s:.*){header}/", lazy=True)
            forms.append(f"{text} {_GAP} {self._arguments(syntax, schema)}")
        return f"({' | '.join(forms)}) {self._literal(syntax.closing)}"

    def _rule(self, body: str, lazy: bool = False) -> str:
        rule = f"[lazy]: {body}" if lazy else f": {body}"
        self._size += len(rule)
        if self._size > MAX_GRAMMAR_BYTES:
            raise BadRequest(f"their grammar is over the limit of {MAX_GRAMMAR_BYTES >> 20} MiB", "tools")
        return self._rules.setdefault(rule, f"r{len(self._rules)}")

    def _pieces(self, text: str) -> list[str]:
        markers = [re.escape(marker) for marker in self._special if marker in text]
        return [piece for piece in re.split(f"({'|'.join(markers) or '(?!)'})", text) if piece]

    def _literal(self, text: str, name: str = "") -> str:
        return " ".join(
            f"<[{self._special[piece]}]>" if piece in self._special else quoted(piece.replace(NAME, name))
            for piece in self._pieces(text)
        )

    def _until(self, marker: str, text: str = "/(?s:.*)/") -> str:
        """`text`, a lexeme, up to the first `marker`, and then the marker."""
        first, *rest = self._pieces(marker)
        if first in self._special:
            empty_too = text == "/(?s:.*)/"
            return f"{_TEXT if empty_too else self._terminal(text)} {self._literal(marker)}"
        return f"{self._rule(f'({text}) {quoted(first)}', lazy=True)} {self._literal(''.join(rest))}"

    def _terminal(self, lexeme: str) -> str:
        return self._rules.setdefault(f": {lexeme}", f"T{len(self._rules)}")

    def _json(self, schema: Json, root: Json) -> str:
        return JsonRules(root, "tools", self._rule).value(schema)

    def _arguments(self, syntax: CallSyntax, schema: Json) -> str:
        # Left free, a model may go on inventing arguments.
        closed = {"additionalProperties": False} if "properties" in schema else {}
        schema = {"type": "object"} | closed | schema
        # Called only to check the limits on a schema, which hold in every format.
        with suppress(InexactConstant):
            enforceable(schema, "tools")
        if isinstance(syntax.arguments, Tags):
            return self._tagged(syntax.arguments, schema)
        return self._gemma(schema, schema) if syntax.arguments == "gemma" else self._json(schema, schema)

    def _tagged(self, tags: Tags, schema: Json) -> str:
        [plain, *others] = branches(schema, schema)
        if others or not is_plain_object(plain):
            raise BadRequest("this model's format takes only parameters that are a plain object", "tools")
        if "properties" not in plain:
            before, after = tags.before.split(NAME)
            name = f"{self._literal(before)} /[A-Za-z0-9_]+/ {self._literal(after)}"
            return f"({name} {self._until(tags.after)})*"
        members = []
        for name, value in plain["properties"].items():
            forms = " | ".join(self._bare(branch, schema, tags.after) for branch in branches(value, schema))
            optional = "" if name in plain.get("required", ()) else "?"
            members.append(self._rule(f"{self._literal(tags.before, name)} ({forms})") + optional)
        return " ".join(members)

    def _bare(self, schema: Json, root: Json, after: str) -> str:
        """A value and its closing tag, where a string has no quotes."""
        if string := self._string(schema, after):
            return string
        if schema.get("type") == "string":
            keywords = ", ".join(schema.keys() - _STRING - NOTES)
            raise BadRequest(
                f"{keywords:.100} cannot be enforced on a string in this model's format", "tools"
            )
        # Many templates write booleans as Python does.
        python = ' | "True" | "False"' if schema == {"type": "boolean"} else ""
        return (
            f"({self._json(schema, root)}{python}) {self._literal(after)}" if schema else self._until(after)
        )

    def _string(self, schema: Json, after: str) -> str | None:
        """A string without quotes or escapes, and then `after`. None if the schema is not such a string's."""
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and any(isinstance(each, str) for each in choices):
            strings = [quoted(each) for each in choices if isinstance(each, str)]
            return f"({' | '.join(strings)}) {self._literal(after)}"
        if choices or schema.get("type") != "string" or schema.keys() - _STRING - NOTES:
            return None
        least, most = schema.get("minLength", 0), schema.get("maxLength")
        if not isinstance(least, int | float) or not isinstance(most, int | float | None):
            return None
        if not (least or most is not None or "pattern" in schema):
            return self._until(after)
        text = f"/(?s:.{{{int(least)},{'' if most is None else int(most)}}})/"
        if "pattern" in schema:
            text += f" & /{_whole(str(schema['pattern']))}/"
        return self._until(after, text)

    def _gemma(self, schema: Any, root: Json, depth: int = _GEMMA_DEPTH) -> str:
        return self._rule(" | ".join(self._gemma_value(each, root, depth) for each in branches(schema, root)))

    def _gemma_value(self, schema: Json, root: Json, depth: int) -> str:
        if string := self._string(schema, _GEMMA_QUOTE):
            return f"{self._literal(_GEMMA_QUOTE)} {string}"
        if depth and schema.get("type") == "array" and schema.keys() == {"type", "items"}:
            item = self._gemma(schema["items"], root, depth - 1)
            return f'"[" ({item} ("," {item})*)? "]"'
        properties = schema.get("properties") if is_plain_object(schema) else None
        if not depth or not properties or len(properties) > _GEMMA_PROPERTIES:
            return self._json(schema, root)
        members = []
        # Gemma's template sorts the keys.
        for name in sorted(properties):
            key = name if re.fullmatch(r"\w+", name) else json.dumps(name)
            member = f"{quoted(key + ':')} {self._gemma(properties[name], root, depth - 1)}"
            members.append((member, name in schema.get("required", ())))
        return braced(members, ",", self._rule)


def _whole(pattern: str) -> str:
    """JSON Schema's patterns are searched for, and Lark's match a whole lexeme."""
    start = "" if pattern.startswith("^") else "(?s:.*)"
    end = "" if pattern.endswith("$") and not pattern.endswith("\\$") else "(?s:.*)"
    inner = pattern[0 if start else 1 : None if end else -1]
    escaped = re.sub(r"\\.|[/\n]", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), inner)
    return f"{start}(?:{escaped}){end}"
