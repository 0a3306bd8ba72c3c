"""Random walks through the masks, judged by the jsonschema library."""

import json
import random

import jsonschema
import llguidance
import pytest
import torch
from tokenizers import normalizers

from marula.errors import BadRequest, Overloaded
from marula.text import grammar
from marula.text.grammar import SchemaCompiler
from marula.text.schemas import MAX_LINKED_SUBSCHEMAS, MAX_PROPERTIES, enforceable
from tests import tiny

END = 2
# No float holds it.
ID = 1234567890123456789


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.fixture
def compiler(tokenizer):
    return SchemaCompiler(tokenizer, tiny.VOCABULARY, [END])


def walk(mask, seed=0):
    rng, tokens = random.Random(seed), [1]
    while tokens[-1] != END:
        scores = mask(torch.tensor([tokens]), torch.zeros(1, tiny.VOCABULARY))[0]
        tokens.append(rng.choice(scores.isfinite().nonzero()[:, 0].tolist()))
    return tokens[1:]


def chain(length, link=lambda target: target):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"const": 7}}}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": ["a</s>b", "<s>"]},
        {"const": {"</s>": "<pad>"}},
        {"const": "cafe\u0301"},
        {"enum": [2**53, -(2**62)]},
        {"enum": [ID]},
        {"type": ["integer", "null"], "enum": [ID, -ID, 2**64 + 1, "no", None]},
        {"type": "array", "items": {"const": {"id": [10**30]}}, "minItems": 2, "maxItems": 3},
        {
            "$defs": {
                "Id": {"title": "Id", "type": "integer", "enum": [ID, ID + 1]},
                "On": {"type": "boolean"},
            },
            "title": "Order",
            "type": "object",
            "properties": {
                "a": {"anyOf": [{"$ref": "#/$defs/Id"}, {"type": "null"}], "default": None},
                'é"': {"type": "integer", "minimum": 0, "maximum": 20},
                "ids": {"type": "array", "items": {"const": ID + 2}},
                "on": {"$ref": "#/$defs/On"},
            },
            "required": ["ids"],
        },
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "minimum": 0, "maximum": 2**64 - 1},
        {"type": "integer", "minimum": 2**62 + 1},
        {"type": "integer", "exclusiveMaximum": -ID},
        {"type": "integer", "minimum": 10**17 + 1, "maximum": 10**17 + 63},
        {"type": "integer", "exclusiveMinimum": -(10**17) - 96, "exclusiveMaximum": -(10**17)},
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 3.4e38, "multipleOf": 1},
        {"type": "array", "items": {"const": 1}, "minItems": 2.0, "maxItems": 3.0},
        {"const": [1, 2], "x-guidance": {"item_separator": ";"}},
        {"type": "boolean", "default": {"enum": [2**53 + 1]}},
        {
            "type": "object",
            "properties": {"default": {"const": 1}, "enum": {"type": "integer", "maximum": 2**63 - 1}},
            "required": ["default", "enum"],
            "additionalProperties": False,
        },
    ],
    ids=json.dumps,
)
def test_an_answer_that_stops_validates(compiler, tokenizer, schema):
    for seed in range(8):
        text = tokenizer.decode(walk(compiler.compile(schema), seed), skip_special_tokens=True)
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"enum": [ID, 1], "maximum": 5}, f"{ID} cannot be enforced exactly"),
        ({"oneOf": [{"const": ID}, {"type": "integer"}]}, "cannot be enforced exactly"),
        ({"properties": {"id": {"const": ID}, "next": {"$ref": "#"}}}, "cannot be enforced exactly"),
        ({"type": "integer", "minimum": 2**64}, "minimum leaves no number"),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        (chain(4000), r"contain a \$ref"),
        ({"properties": {str(n): {} for n in range(MAX_PROPERTIES + 1)}}, "6,000 properties"),
    ],
)
def test_what_cannot_be_enforced_is_refused(compiler, schema, words):
    with pytest.raises(BadRequest, match=f"json_schema: .*{words}"):
        compiler.compile(schema)


def test_a_string_holds_no_special_token(compiler):
    mask, quote = compiler.compile({"type": "string"}), tiny.tokenizer().convert_tokens_to_ids('"')
    for tokens in ([1], [1, quote]):
        scores = mask(torch.tensor([tokens]), torch.zeros(1, tiny.VOCABULARY))[0]
    assert scores[:3].isinf().all()
    assert scores.isfinite().sum() > 200


def test_the_longest_chain_of_references_fits_the_stack(compiler, tokenizer):
    assert tokenizer.decode(walk(compiler.compile(chain(MAX_LINKED_SUBSCHEMAS - 1)))) == "7</s>"


def test_instances_share_one_compiled_schema(compiler, tokenizer, monkeypatch):
    made, matcher = [], llguidance.LLMatcher

    class Counted:
        grammar_from_json_schema = matcher.grammar_from_json_schema

        def __new__(cls, *args, **options):
            made.append(matcher(*args, **options))
            return made[-1]

    monkeypatch.setattr(llguidance, "LLMatcher", Counted)
    masks = [compiler.compile({"enum": ["nut", "fruit"]}) for _ in range(4096)]
    assert len(made) == 1
    assert {tokenizer.decode(walk(masks[seed], seed)) for seed in range(8)} == {'"nut"</s>', '"fruit"</s>'}


def test_the_schemas_in_use_are_bounded(compiler, monkeypatch):
    monkeypatch.setattr(grammar, "MAX_LIVE_BYTES", 40_000)
    with pytest.raises(Overloaded, match="different schemas"):
        _ = [compiler.compile({"const": n}) for n in range(40)]
    for n in range(40):
        compiler.compile({"const": n})


def test_a_lark_grammar_holds_schemas_and_special_tokens(compiler, tokenizer):
    mask = compiler.compile_lark(f"start: <[1]> body\nbody: %json {enforceable({'const': [1, 2]})}", "tools")
    assert tokenizer.decode(walk(mask)) == "<s>[1, 2]</s>"
