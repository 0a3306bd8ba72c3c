"""The input items and tools of the Responses API, as a chat has them."""

from typing import Any

from ..errors import BadRequest
from ..messages import Json

NO_STATE = "Marula stores no conversations or responses; send the whole history in input"


def chat_tool(tool: Json, place: str) -> Json:
    if tool.get("type") != "function":
        raise BadRequest("only the type function is supported", place)
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


def chat_messages(items: list[Json], instructions: str | None) -> list[Json]:
    """The reasoning, text and calls of one turn are items of their own here, and one message in a chat."""
    messages: list[Json] = []

    def turn_without(*keys: str) -> Json:
        last = messages[-1] if messages else {}
        if last.get("role") != "assistant" or any(key in last for key in keys):
            messages.append({"role": "assistant"})
        return messages[-1]

    for number, item in enumerate(items):
        kind, place = item.get("type") or "message", f"input.{number}"
        if kind == "reasoning":
            said = _content(item.get("content") or item.get("summary") or [], place)
            text = said if isinstance(said, str) else "".join(str(part.get("text")) for part in said)
            turn_without("reasoning_content", "content", "tool_calls")["reasoning_content"] = text
        elif kind == "function_call":
            function = {"name": item.get("name"), "arguments": item.get("arguments")}
            turn_without().setdefault("tool_calls", []).append(
                {"id": item.get("call_id"), "function": function}
            )
        elif kind == "function_call_output":
            content = _content(item.get("output"), place)
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        elif kind != "message" or "role" not in item:
            stored = kind == "item_reference" or (kind == "message" and "id" in item)
            raise BadRequest(NO_STATE if stored else "give a message, reasoning, a call or its output", place)
        elif item["role"] == "assistant":
            turn_without("content")["content"] = _content(item.get("content"), place)
        else:
            messages.append({"role": item["role"], "content": _content(item.get("content"), place)})
    if instructions:
        # Many templates take only one system message.
        own = messages.pop(0)["content"] if messages[0]["role"] in ("system", "developer") else []
        parts = [{"type": "text", "text": own}] if isinstance(own, str) else own
        messages.insert(0, {"role": "system", "content": [{"type": "text", "text": instructions}, *parts]})
    return messages


def _content(given: Any, place: str) -> str | list[Json]:
    if isinstance(given, str):
        return given
    if not isinstance(given, list) or not all(isinstance(part, dict) for part in given):
        raise BadRequest("its content must be a string or a list of parts", place)
    return [
        {"type": "image_url", "image_url": {"url": part.get("image_url")}}
        if part.get("type") == "input_image"
        else {"type": "text", "text": part.get("text")}
        if str(part.get("type")).endswith("text")
        else part
        for part in given
    ]
