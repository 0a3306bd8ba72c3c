"""What a template writes must parse back to itself, and what a grammar allows must parse and validate."""

import functools
import itertools
import json
from types import SimpleNamespace

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.errors import BadRequest
from marula.tasks.generation_options import TextGenerationOptions
from marula.text.prompting import Prompting
from marula.text.response_formats import TOOL_FORMATS
from tests import tiny_chat
from tests.tiny_chat import QUESTION, TEMPLATES

PARAMETERS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "maxLength": 8},
        "zip": {"type": "string", "pattern": "^[0-9]{3}/[a-z]$"},
        "count": {"type": "integer", "minimum": -5, "maximum": 99},
        "ripe": {"type": "boolean"},
        "kind": {"anyOf": [{"enum": ["goat", "éléphant"], "type": "string"}, {"type": "null"}]},
        "box": {"$ref": "#/$defs/Box"},
    },
    "required": ["zip", "count", "box"],
    "additionalProperties": False,
    "$defs": {
        "Box": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"enum": ["a", "b"]}, "maxItems": 2}},
            "required": ["tags"],
            "additionalProperties": False,
        }
    },
}
TOOLS = [
    {"type": "function", "function": {"name": "pick", "parameters": PARAMETERS, "strict": True}},
    {"type": "function", "function": {"name": "pick_all"}},
]
FORCEABLE = [each.name for each in TOOL_FORMATS if each.syntax]


@functools.cache
def prompting_of(name, markers=True):
    tokenizer = tiny_chat.tokenizer(TEMPLATES.get(name, name), markers)
    return Prompting(tokenizer, SimpleNamespace(stop_tokens=frozenset([2])), len(tokenizer), len(tokenizer))


def asked(prompting, **fields):
    options = TextGenerationOptions(**{"messages": [QUESTION], "tools": TOOLS} | fields)
    return options, prompting.encode(options, 4096)


def parsed(prompting, pieces, **fields):
    parser = prompting.parser(*asked(prompting, **fields))
    for piece in pieces:
        parser.feed(piece)
    parser.finish()
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in parser.calls]
    return "".join(parser.reasoning), "".join(parser.text), calls


def written(prompting, message):
    """What a model that was trained on this turn writes, without the token that stops it."""
    prompt = asked(prompting)[1].text
    text = prompting.template.render([QUESTION, message], TOOLS, add_generation_prompt=False)
    tokens = prompting.tokenizer.encode(text.removeprefix(prompt), add_special_tokens=False)
    assert tokens[-1] in prompting.turn_ends
    return prompting.tokenizer.decode(tokens[:-1])


@pytest.mark.parametrize("name", TEMPLATES)
@settings(max_examples=8)
@given(
    code=st.text(" \n\"'\\{}<>/:,aé1", max_size=8),
    count=st.integers(-5, 99),
    cuts=st.lists(st.integers(0, 400), max_size=40),
)
def test_a_turn_parses_back_to_itself_however_it_is_cut(name, code, count, cuts):
    prompting = prompting_of(name)
    assert prompting.format.tools.name == name
    arguments = {"code": code, "zip": "750", "count": count, "ripe": False, "box": {"tags": ["a"]}}
    calls = [("pick", arguments), ("pick_all", {})][: prompting.template.calls_a_turn]
    thought = "Let me\nsee." if "reasoning_content" in TEMPLATES[name] else ""
    listed = [{"id": "call_1", "function": {"name": each, "arguments": given}} for each, given in calls]
    for fields, expected in (
        ({"tool_calls": listed}, ("", calls)),
        ({"content": "A <think> b"}, ("A <think> b", [])),
    ):
        text = written(prompting, {"role": "assistant", "reasoning_content": thought} | fields)
        places = [0, *sorted(cuts), len(text) + 400]
        for pieces in (
            [text],
            text,
            [text[start:end] for start, end in itertools.pairwise(places)],
        ):
            assert parsed(prompting, pieces) == (thought, *expected)


def test_harmony_is_read_as_the_model_writes_it():
    thought = "<|channel|>analysis<|message|>Easy.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.pick_all <|constrain|>json<|message|>{"a": 1}'
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    prompting = prompting_of("Harmony")
    assert parsed(prompting, thought + preamble + call) == ("Easy.", "Wait.", [("pick_all", {"a": 1})])
    assert parsed(prompting, thought + "<|channel|>final<|message|>Yes", tools=[]) == ("Easy.", "Yes", [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Hermes", 'Look: <tool_call>\n{"name": "pick", "arguments": {"count": }}\n</tool_call> and more'),
        ("Hermes", '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "pick", "arguments": {"count": NaN}}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "pick", "arguments": [1]}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "pick", "args": {"count": 3}}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "pick", "count": 3}\n</tool_call>'),
        ("Hermes", '<tool_call>\n{"name": "pick", "argu'),
        ("Qwen XML", "<tool_call>\n<function=pick>\ncount is 3\n</function>\n</tool_call>"),
        ("Qwen XML", "<tool_call>\n<function=pick>\n<parameter=count>\n3\n</parameter>"),
        ("Mistral's list", '[TOOL_CALLS] [{"name": "pick", "arguments": {}}, 7]'),
        ("Llama 3", '{"name": "pick", "parameters": {}} is what I would say.'),
        ("Gemma 4", "<|tool_call>call:pick{count:}<tool_call|>"),
    ],
)
def test_a_malformed_call_comes_back_as_text(name, text):
    assert parsed(prompting_of(name), text) == parsed(prompting_of(name), [text]) == ("", text, [])


def test_a_string_may_hold_the_closing_tag():
    text = '<tool_call>\n{"name": "pick", "arguments": {"code": "</tool_call>"}}\n</tool_call>'
    assert parsed(prompting_of("Hermes"), text) == ("", "", [("pick", {"code": "</tool_call>"})])


def test_reasoning_that_the_prompt_opens_is_kept_apart():
    opens = TEMPLATES["Hermes"] + "{{ '<think>\n' if enable_thinking is not false else '<think></think>' }}"
    prompting = prompting_of(opens)
    assert parsed(prompting, "Hm.\n</think>\n\nYes. ") == ("Hm.", "Yes. ", [])
    assert parsed(prompting, "Hm, it") == ("Hm, it", "", [])
    for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
        assert parsed(prompting, " Yes.", **off) == ("", " Yes.", [])


def test_the_tokenizers_own_response_template_wins():
    prompting = prompting_of(TEMPLATES["Hermes"] + " ")
    calls = {
        "open": "CALL ",
        "close": "<|im_end|>",
        "content": "json",
        "transform": {"function": "{content}"},
    }
    prompting.tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {"thinking": {"open": "((", "close": "))"}, "tool_calls": calls, "content": {}},
    }
    text = '((Hm.))Yes CALL {"name": "pick", "arguments": {"count": "3"}}'
    assert parsed(prompting, text) == ("Hm.", "Yes", [("pick", {"count": 3})])


def sampled(prompting, seed, start="", **fields):
    """A random walk through the grammar that begins with `start`. Markers are likely, so that it ends."""
    mask, tokenizer = prompting.grammar(*asked(prompting, **fields)), prompting.tokenizer
    forced, tokens = tokenizer.encode(start, add_special_tokens=False), [0]
    random = torch.Generator().manual_seed(seed)
    likely = [*prompting.format.added_tokens.values(), *tokenizer.convert_tokens_to_ids(['"', "}", "]"])]
    while tokens[-1] not in prompting.turn_ends:
        assert len(tokens) < 1500
        scores = torch.rand(1, len(tokenizer), generator=random)
        scores[0, likely] += 0.2
        scores = mask(torch.tensor([tokens]), scores)[0]
        tokens.append(forced.pop(0) if forced else int(scores.argmax()))
        assert scores[tokens[-1]] > -1
    return parsed(prompting, [tokenizer.decode(tokens[1:-1])], **fields)


@pytest.mark.parametrize("name", FORCEABLE)
def test_a_forced_call_parses_and_follows_its_schema(name):
    prompting, named = prompting_of(name), {"type": "function", "function": {"name": "pick"}}
    for seed in range(4):
        _, text, [(called, arguments)] = sampled(prompting, seed, tool_choice=named)
        assert (text, called) == ("", "pick")
        jsonschema.validate(arguments, PARAMETERS)
        _, text, calls = sampled(prompting, seed, tool_choice="required")
        assert calls and not text
        assert all(arguments == {} for called, arguments in calls if called == "pick_all")


@pytest.mark.parametrize("markers", [True, False], ids=["tokens", "spelled out"])
def test_a_schema_binds_the_answer_and_not_the_reasoning(markers):
    prompting = prompting_of("Hermes", markers)
    for start, expected in (("<think>Not {JSON.</think>", "Not {JSON."), ("{", "")):
        reasoning, text, _ = sampled(prompting, 0, start, tools=[], json_schema=PARAMETERS)
        assert reasoning == expected
        jsonschema.validate(json.loads(text), PARAMETERS)
    _, text, calls = sampled(prompting, 0, 'Well: <tool_call>\n{"name": "pick"', parallel_tool_calls=False)
    assert text == "Well:"
    jsonschema.validate(calls[0][1], PARAMETERS)


def test_llamas_bare_json_is_held_to_a_strict_schema_only_where_it_is_a_call():
    prompting = prompting_of("Llama 3")
    for start in ('{"name": "pick"', '{"type": "function", "name": "pick"', '{\n  "name": "pick"'):
        _, text, [(called, arguments)] = sampled(prompting, 0, start + ', "parameters":')
        assert (text, called) == ("", "pick")
        jsonschema.validate(arguments, PARAMETERS)
    person = 'Here: {"name": "Tendai", "age": 3}'
    assert sampled(prompting, 0, person + "<|eot_id|>") == ("", person, [])


def test_only_a_strict_tool_is_refused_for_its_schema():
    def tools(strict):
        parameters = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
        return [
            {"type": "function", "function": {"name": "pick", "parameters": parameters, "strict": strict}}
        ]

    prompting = prompting_of("Hermes")
    assert sampled(prompting, 0, tools=tools(False), tool_choice="required")[2][0][0] == "pick"
    with pytest.raises(BadRequest, match="uniqueItems"):
        prompting.grammar(*asked(prompting, tools=tools(True)))
    with pytest.raises(BadRequest, match="no grammar"):
        prompting_of("LFM2").grammar(*asked(prompting, tool_choice="required"))
