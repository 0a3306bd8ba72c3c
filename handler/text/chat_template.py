"""Rendering a chat, in the shape that the model's own template takes.

Templates differ in what they expect, and most drop the rest in silence. So each is tried on small samples.
"""

import hashlib
import json
import re
from functools import cached_property
from typing import Any

from ..errors import BadRequest
from ..messages import Json

_QUESTION, _SAMPLE = "sample question", "sample words"
_ASKED: list[Json] = [{"role": "user", "content": _QUESTION}]
_PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}}
SAMPLE_ARGUMENTS = {"city": "sample city", "days": 3}
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "sample_tool",
            "description": "A sample.",
            "parameters": {
                "type": "object",
                "properties": {name: kind | {"description": name} for name, kind in _PARAMETERS.items()},
                "required": list(_PARAMETERS),
            },
        },
    }
]
# Mistral's templates take only ids of this length.
_SHORT_ID = 9


def _sample_calls(count: int, id_length: int = _SHORT_ID) -> list[Json]:
    function = {"name": "sample_tool", "arguments": SAMPLE_ARGUMENTS}
    calls = [{"id": str(n) * id_length, "type": "function", "function": function} for n in range(count)]
    return [*_ASKED, {"role": "assistant", "content": "", "tool_calls": calls}]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.source = str(tokenizer.chat_template or "")

    def render(self, messages: list[Json], tools: list[Json] | None = None, **options: Any) -> Any:
        """`messages` are OpenAI's, with each call's arguments as an object. `options` go to transformers."""
        if not self.source:
            raise BadRequest("this model has no chat template; send a prompt", "messages")
        options = {"add_generation_prompt": True, "tokenize": False, "return_dict": False} | options
        turns = [self._with_content(turn) for turn in self._with_calls(messages)]
        try:
            return self.tokenizer.apply_chat_template(turns, tools=tools or None, **options)
        except Exception as error:
            # A template is a program, and can fail in any way.
            reason = f"the model's chat template fails on them: {str(error) or repr(error):.300}"
            raise BadRequest(reason, "messages") from None

    def _tried(self, turns: list[Json], tools: list[Json] | None = None, prompt: bool = False) -> str:
        """The text of a sample, or nothing if the template fails on it."""
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    turns, tools=tools, add_generation_prompt=prompt, tokenize=False
                )
            )
        except Exception:
            return ""

    @cached_property
    def _roles_in_parts(self) -> set[str]:
        """The roles whose text is shown only if it comes as a list of parts."""

        def shows(role: str, content: Any) -> bool:
            turn, asked = {"role": role, "content": content}, _ASKED
            if isinstance(content, list) or "user" in roles:
                asked = [{"role": "user", "content": _parts(_QUESTION)}]
            chat = {"user": [turn], "system": [turn, *asked]}.get(role, [*asked, turn])
            return _SAMPLE in self._tried(chat)

        roles: set[str] = set()
        for role in ("user", "system", "assistant", "tool"):
            if not shows(role, _SAMPLE) and shows(role, _parts(_SAMPLE)):
                roles.add(role)
        return roles

    def _with_content(self, turn: Json) -> Json:
        # "developer" is OpenAI's newer name for "system", and few templates know it.
        if turn["role"] == "developer" and "developer" not in self.source:
            turn = turn | {"role": "system"}
        content = turn.get("content") or ""
        if isinstance(content, list) and all(part["type"] == "text" for part in content):
            content = "\n".join(part["text"] for part in content)
        if isinstance(content, str) and turn["role"].replace("developer", "system") in self._roles_in_parts:
            content = _parts(content)
        return turn | {"content": content}

    def _sample(self, turns: list[Json], tools: list[Json] | None = None, prompt: bool = False) -> str:
        """As `_tried`, with each turn's content in the shape that the template takes."""
        return self._tried(list(map(self._with_content, turns)), tools, prompt)

    @cached_property
    def prompt_with_tools(self) -> str:
        """A sample prompt that offers a tool, or nothing if the template takes no tools."""
        text = self._sample(_ASKED, SAMPLE_TOOLS, prompt=True)
        return text if "sample_tool" in text else ""

    def sample_answer(self, calls: int) -> str:
        """What the template writes for a turn with so many calls, from where it differs from a prompt."""
        whole = self._sample(_sample_calls(calls), SAMPLE_TOOLS)
        prompt, whole = (text.rpartition(_QUESTION)[2] for text in (self.prompt_with_tools, whole))
        while not whole.startswith(prompt):
            # A prompt may open or close a block of reasoning that a finished turn lacks.
            prompt = prompt[: max(prompt.rfind("<"), 0)]
        return whole[len(prompt) :]

    @cached_property
    def calls_a_turn(self) -> int:
        """0 if the template does not show calls, 1 if it takes one in a turn, and else 2."""
        return next((n for n in (2, 1) if self.sample_answer(n).count("sample city") == n), 0)

    @cached_property
    def _takes_any_id(self) -> bool:
        return bool(self._sample(_sample_calls(1, 20), SAMPLE_TOOLS))

    @cached_property
    def _shows_results(self) -> bool:
        result = {"role": "tool", "content": _SAMPLE, "name": "sample_tool", "tool_call_id": "0" * _SHORT_ID}
        before = _sample_calls(1) if self.calls_a_turn else [*_ASKED, {"role": "assistant", "content": "?"}]
        return _SAMPLE in self._sample([*before, result], SAMPLE_TOOLS)

    @cached_property
    def _takes_text_beside_reasoning(self) -> bool:
        """In a turn with calls. gpt-oss's template shows either as reasoning, and refuses both at once."""
        *asked, turn = _sample_calls(1)
        both = turn | {"content": _SAMPLE, "reasoning_content": _SAMPLE}
        return bool(self._sample([*asked, both], SAMPLE_TOOLS))

    def _with_calls(self, messages: list[Json]) -> list[Json]:
        """Calls and their results in a form that the template shows, if need be as plain text."""
        if not any(turn["role"] == "tool" or turn.get("tool_calls") for turn in messages):
            return messages
        names: dict[str, str] = {}
        turns = []
        for turn in map(dict, messages):
            if calls := turn.pop("tool_calls", None):
                names |= {call["id"]: call["function"]["name"] for call in calls if "id" in call}
                said = turn.get("content") or []
                said = _parts(said) if isinstance(said, str) else said
                if self.calls_a_turn:
                    turn["tool_calls"] = [call | self._id(call, "id") for call in calls]
                    if said and turn.get("reasoning_content") and not self._takes_text_beside_reasoning:
                        turn["content"] = [*_parts(turn.pop("reasoning_content")), *said]
                else:
                    turn["content"] = [*said, *(part for call in calls for part in _call_as_text(call))]
            elif turn["role"] == "tool":
                if name := names.get(turn.get("tool_call_id", "")):
                    turn.setdefault("name", name)
                turn |= self._id(turn, "tool_call_id") if self._shows_results else {"role": "user"}
            turns.append(turn)
        return _one_call_a_turn(turns) if self.calls_a_turn == 1 else turns

    def _id(self, holder: Json, key: str) -> Json:
        given = holder.get(key, "")
        if self._takes_any_id or len(given) == _SHORT_ID:
            return {}
        return {key: hashlib.sha256(given.encode()).hexdigest()[:_SHORT_ID]}

    @cached_property
    def _turn_end(self) -> str:
        """The marker that the template writes after an answer. A model that was trained on it ends there."""
        chat = [*_ASKED, {"role": "assistant", "content": _SAMPLE, "reasoning_content": "sample thought"}]
        before, _, after = self._sample(chat).partition(_SAMPLE)
        added = [
            re.escape(token) for token in self.tokenizer.get_added_vocab() if token.strip() and token in after
        ]
        # Some fine-tunes spell the marker out in ordinary tokens.
        patterns = [*sorted(added, key=len, reverse=True), r"<\|\w+\|>"]
        within = before.rpartition("sample thought")[2] if "sample thought" in before else ""
        while marker := re.match(rf"\s*({'|'.join(patterns)})", after):
            # One that also ends the reasoning does not end the turn.
            if marker[1] not in within:
                return marker[1]
            after = after[marker.end() :]
        return ""

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Where a chat stops, besides at the stop tokens of the model's configs."""
        ends = (self.tokenizer.eos_token_id, self.tokenizer.get_added_vocab().get(self._turn_end))
        return frozenset(token for token in ends if token is not None)

    @cached_property
    def end_strings(self) -> list[str]:
        spelled_out = self._turn_end and self._turn_end not in self.tokenizer.get_added_vocab()
        return [self._turn_end] if spelled_out else []


def _parts(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def _call_as_text(call: Json) -> list[Json]:
    return _parts(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")


def _one_call_a_turn(turns: list[Json]) -> list[Json]:
    """Parallel calls, which another model may have made, as a sequence of calls and results."""
    ordered: list[Json] = []
    waiting: dict[Any, Json] = {}
    for turn in turns:
        if len(calls := turn.get("tool_calls", ())) > 1:
            for number, call in enumerate(calls):
                # Some clients give every call the same id, or none.
                key = object() if call.get("id") in waiting else call.get("id")
                waiting[key] = ({"role": "assistant"} if number else turn) | {"tool_calls": [call]}
            continue
        if turn["role"] != "tool":
            ordered += waiting.values()
            waiting = {}
        elif waiting:
            answered = turn.get("tool_call_id")
            ordered.append(waiting.pop(answered if answered in waiting else next(iter(waiting))))
        ordered.append(turn)
    return [*ordered, *waiting.values()]
