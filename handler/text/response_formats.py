"""The ways in which model families write reasoning and tool calls.

Each format says how to read it, as fields of a transformers `response_template`, and how to write it, for a
grammar that forces it.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..messages import Json

# Stands for the function's or the argument's name in the texts below.
NAME = "\0"


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    # A chat template that holds this text belongs to the format.
    sign: str
    # The patterns that the parser looks for. An answer may speak of the opening, so only its start counts.
    open_pattern: str
    close_pattern: str
    # The header of the answer itself, where it has one, and every form of it that the parser drops.
    answer_opening: str = ""
    header_pattern: str | None = None


class Tags(NamedTuple):
    """What stands around each argument's value, in a format that writes strings bare."""

    before: str
    after: str


@dataclass(frozen=True)
class CallSyntax:
    """A call is `trigger`, `opening`, the arguments and `closing`, with free white space after the first."""

    trigger: str
    opening: str
    arguments: Literal["json", "gemma"] | Tags
    closing: str
    # The calls of a turn share one trigger, and form a JSON array.
    listed: bool = False
    # Where ordinary text may hold `trigger`: the pattern of all that comes before a call's arguments.
    header_pattern: str = ""


@dataclass(frozen=True)
class ToolFormat:
    name: str
    field: Json
    # None if no grammar can force a call.
    syntax: CallSyntax | None
    # Tokens that end a turn which calls a tool, and which a model's configs often leave out.
    end_tokens: tuple[str, ...] = ()


_HARMONY_TURN = r"(?:\A|<\|start\|>assistant)"
_HARMONY_TYPE = r" ?(?:<\|constrain\|>)? ?\w*<\|message\|>"
_HARMONY_TOOL = r"\s*to=functions\.(?P<name>[^\s<]+)"
_COMMENTARY = r"<\|channel\|>(?:commentary|analysis)"

REASONING_FORMATS = (
    ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>",
        r"(?:<\|start\|>assistant)?<\|channel\|>analysis<\|message\|>",
        r"<\|end\|>",
        "<|channel|>final<|message|>",
        rf"(?:<\|start\|>assistant)?<\|channel\|>(?:final|commentary){_HARMONY_TYPE}|<\|end\|>",
    ),
    ReasoningFormat(
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        "to=self",
        rf"{_HARMONY_TURN} to=self<\|message\|>",
        r"<\|eom\|>",
        " to=user<|message|>",
        rf"{_HARMONY_TURN}(?: to=user)?<\|message\|>|<\|eom\|>",
    ),
    ReasoningFormat(
        "<|channel>thought\n", "<channel|>", "<channel|>", r"\A\s*<\|channel>thought\n?", r"<channel\|>"
    ),
    ReasoningFormat("[THINK]", "[/THINK]", "[/THINK]", r"\A\s*\[THINK\]", r"\[/THINK\]"),
    # GLM closes a block that it never opened, to answer at once.
    ReasoningFormat("<think>", "</think>", "</think>", r"\A\s*(?:<think>|(?=</think>))", "</think>"),
)

_NAMED = {"transform": {"function": {"name": "{name}", "arguments": "{content}"}}}
_LISTED = {
    "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
    "transform_each": True,
}
_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE} ?"
_LLAMA_HEADER = rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{NAME}",\s*"parameters":'
_JSON_OPENING = f'{{"name": "{NAME}", "arguments": '


def _tagged(opening: str, closing: str, argument: str) -> Json:
    how = {"content": "xml-inline", "content_args": {"tag_pattern": argument}}
    return {"open_pattern": opening, "close_pattern": closing} | how | _NAMED


HERMES = ToolFormat(
    "Hermes",
    {
        "open_pattern": "<tool_call>",
        # A string among the arguments may hold the closing tag.
        "close_pattern": r"</tool_call>(?<=\}\s*</tool_call>)",
        "content": "json",
        "transform": {"function": "{content}"},
    },
    CallSyntax("<tool_call>", _JSON_OPENING, "json", "}\n</tool_call>"),
)

TOOL_FORMATS = (
    HERMES,
    ToolFormat(
        "Qwen XML",
        _tagged(
            r"<tool_call>\s*<function=(?P<name>[^<>\n]+)>",
            r"</function>\s*</tool_call>",
            r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
        ),
        CallSyntax(
            "<tool_call>",
            f"<function={NAME}>\n",
            Tags(f"<parameter={NAME}>\n", "\n</parameter>\n"),
            "</function>\n</tool_call>",
        ),
    ),
    ToolFormat(
        "GLM",
        _tagged(
            r"<tool_call>\s*(?P<name>[\w.-]+)",
            "</tool_call>",
            r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        CallSyntax(
            "<tool_call>", NAME, Tags(f"<arg_key>{NAME}</arg_key><arg_value>", "</arg_value>"), "</tool_call>"
        ),
        ("<|observation|>",),
    ),
    ToolFormat(
        "Mistral",
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
        }
        | _NAMED,
        CallSyntax("[TOOL_CALLS]", f"{NAME}[ARGS]", "json", ""),
    ),
    ToolFormat(
        "Mistral's list",
        {"open_pattern": r"\[TOOL_CALLS\]", "content": "json"} | _LISTED,
        CallSyntax("[TOOL_CALLS]", _JSON_OPENING, "json", "}", listed=True),
    ),
    ToolFormat(
        "Gemma 4",
        {
            "open_pattern": r"<\|tool_call>\s*call:(?P<name>[\w.-]+)",
            "close_pattern": r"<tool_call\|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        }
        | _NAMED,
        CallSyntax("<|tool_call>", f"call:{NAME}", "gemma", "<tool_call|>"),
        ("<|tool_response>",),
    ),
    ToolFormat(
        "Harmony",
        {
            # The template names the function before the channel, and the model mostly after it.
            "open_pattern": rf"{_HARMONY_TURN}(?:{_HARMONY_TOOL}{_COMMENTARY}|{_COMMENTARY}{_HARMONY_TOOL})"
            + _HARMONY_TYPE,
            "close_pattern": r"<\|call\|>",
            "content": "json",
        }
        | _NAMED,
        CallSyntax("<|channel|>commentary", f"to=functions.{NAME} <|constrain|>json<|message|>", "json", ""),
        ("<|call|>",),
    ),
    ToolFormat(
        "Llama 3",
        {
            "open_pattern": r"(?:<\|python_tag\|>)?" + _LLAMA_HEADER.replace(NAME, r"(?P<name>[\w.-]+)"),
            "close_pattern": r"\}\s*\Z",
            "content": "json",
        }
        | _NAMED,
        CallSyntax('{"name":', f'"{NAME}", "parameters": ', "json", "}", header_pattern=_LLAMA_HEADER),
        ("<|eom_id|>",),
    ),
    ToolFormat(
        "LFM2",
        {
            "open_pattern": r"<\|tool_call_start\|>",
            "close_pattern": r"<\|tool_call_end\|>",
            "content": "python-call-list",
        }
        | _LISTED,
        None,
    ),
    ToolFormat(
        "DeepSeek's DSML",
        _tagged(
            rf'(?:<{_DSML}\w*calls>\s*)?<{_DSML}invoke name="(?P<name>[^"]+)">',
            rf"</{_DSML}invoke>\s*(?:</{_DSML}\w*calls>|(?=<{_DSML}invoke)|\Z)",
            rf'<{_DSML}parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{_DSML}parameter>',
        ),
        None,
    ),
    ToolFormat(
        "Muse",
        _tagged(
            rf"{_HARMONY_TURN} to=[\w.-]+<\|message\|><atem:function_calls>"
            r'\s*<atem:invoke name="(?P<name>[^"]+)">',
            r"</atem:invoke>\s*</atem:function_calls>",
            r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>',
        ),
        None,
    ),
    ToolFormat(
        "MiniCPM",
        _tagged(
            r'<function name="(?P<name>[^"]+)">',
            "</function>",
            r'<param name="(?P<key>[^"]+)">(?:<!\[CDATA\[(?P<value>.*?)\]\]>|(?P<value>.*?))</param>',
        ),
        None,
    ),
)


def response_template(reasoning: ReasoningFormat | None, tools: ToolFormat | None) -> Json:
    fields: Json = {"content": {}}
    if reasoning:
        fields["reasoning_content"] = {
            "open_pattern": reasoning.open_pattern,
            "close_pattern": reasoning.close_pattern,
        }
        if reasoning.header_pattern:
            fields["content"] = {"close_pattern": reasoning.header_pattern}
    if tools:
        fields["tool_calls"] = tools.field
    return {"start_anchor_pattern": r"\A", "fields": fields}
