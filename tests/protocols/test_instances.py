"""Other containers' instances on the predict route: `chatCompletions` and TGI's."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from marula.errors import MarulaError
from marula.protocols.base import Call
from marula.protocols.routes import format_of
from marula.tasks.generation_options import TextGenerationOptions
from tests import tiny
from tests.servers import events_of

PROMPT = "The marula tree grows"
# Vertex AI's SDK turns every integer into a float.
CHAT = {
    "@requestFormat": "chatCompletions",
    "messages": [{"role": "user", "content": PROMPT}],
    "max_tokens": 6.0,
    "temperature": 0.0,
}
RENDERED = f"[user] {PROMPT}\n[assistant] "


def test_each_chat_instance_gets_its_own_completion(text_server, tiny_llama, tiny_adapters):
    predictions = text_server.predict(
        [CHAT | {"n": 2.0}, CHAT | {"model": "one"}, CHAT | {"dynamic-lora": "two"}]
    )
    replies = [ChatCompletion.model_validate(prediction) for prediction in predictions]
    base, one, two = (
        tiny.reference_texts(tiny_llama, [RENDERED], 6, tiny_adapters.get(name))
        for name in ("", "one", "two")
    )
    assert [[choice.message.content for choice in reply.choices] for reply in replies] == [base * 2, one, two]


def test_a_chat_instance_streams_openais_chunks(text_server, tiny_llama):
    *chunks, done = events_of(text_server.stream([CHAT]))
    text = "".join(ChatCompletionChunk.model_validate(chunk).choices[0].delta.content for chunk in chunks)
    assert ([text], done) == (tiny.reference_texts(tiny_llama, [RENDERED], 6), "[DONE]")


def test_schemas_survive_vertexs_floats(text_server):
    schema = {
        "type": "array",
        "items": {"type": "string", "maxLength": 3.0},
        "minItems": 2.0,
        "maxItems": 2.0,
    }
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    (reply,) = text_server.predict([CHAT | {"response_format": response_format, "max_tokens": 200.0}])
    grammar = {"type": "json", "value": schema}
    (text,) = text_server.predict(
        [{"inputs": PROMPT, "parameters": {"grammar": grammar, "max_new_tokens": 200.0}}]
    )
    for answer in (reply["choices"][0]["message"]["content"], text):
        jsonschema.validate(json.loads(answer), schema)


def test_tgi_instances_get_bare_text(text_server, tiny_llama, tiny_adapters):
    instances = [
        {"inputs": PROMPT},
        {"inputs": PROMPT, "parameters": {"adapter_id": "one", "details": False, "typical_p": None}},
        {"inputs": PROMPT, "parameters": {"max_new_tokens": 3.0, "return_full_text": True, "top_k": 0}},
    ]
    assert text_server.predict(instances, max_new_tokens=6) == [
        *tiny.reference_texts(tiny_llama, [PROMPT], 6),
        *tiny.reference_texts(tiny_llama, [PROMPT], 6, tiny_adapters["one"]),
        PROMPT + tiny.reference_texts(tiny_llama, [PROMPT], 3)[0],
    ]


@pytest.mark.parametrize("parameters", [{"do_sample": True}, {"top_p": 0.95}, {"temperature": 1.5}])
def test_tgi_samples_when_asked_or_given_a_sampling_option(text_server, parameters):
    (text,) = text_server.predict([{"inputs": PROMPT, "parameters": parameters}], seed=3, max_new_tokens=12)
    options = {"temperature": 1, "top_k": 0} | {
        name: parameters[name] for name in parameters.keys() - {"do_sample"}
    }
    sampled, greedy = text_server.predict(
        [{"prompt": PROMPT} | options, {"prompt": PROMPT, "temperature": 0}], seed=3, max_tokens=12
    )
    assert text == sampled["text"] != greedy["text"]


@pytest.mark.parametrize(
    ("instances", "index", "field"),
    [
        ([CHAT | {"n": 3}, CHAT | {"top_p": 7}], 1, "top_p"),
        ([CHAT, CHAT | {"logit_bias": {"5000": 1}}], 1, "logit_bias"),
        ([CHAT, {"prompt": PROMPT}], 1, "@requestFormat"),
        ([CHAT | {"@requestFormat": "embeddings"}], 0, "@requestFormat"),
        ([CHAT, CHAT | {"stream": True}], None, "stream"),
        ([{"inputs": PROMPT}, {"inputs": PROMPT, "parameters": {"max_new_tokens": 0}}], 1, "max_new_tokens"),
        ([{"inputs": PROMPT, "parameters": {"typical_p": 0.5}}], 0, "typical_p"),
        ([{"inputs": PROMPT, "parameters": {"details": True}}], 0, "details"),
        ([{"inputs": PROMPT, "parameters": {"grammar": {"type": "regex", "value": "a+"}}}], 0, "grammar"),
        ([{"inputs": PROMPT, "parameters": {"max_tokens": 2, "max_new_tokens": 3}}], 0, "max_new_tokens"),
        ([{"inputs": 5}], 0, "inputs"),
    ],
)
def test_a_refusal_names_the_instance_and_its_own_field(text_server, instances, index, field):
    response = text_server.post({"instances": instances})
    error = response.json()["error"]
    assert (response.status_code, error.get("index"), error["field"]) == (400, index, field)


_NAMES = st.sampled_from(
    [
        *("model", "n", "seed", "messages", "prompt", "content", "role", "type", "text", "stream", "size"),
        *("response_format", "json_schema", "schema", "stream_options", "logprobs", "top_logprobs", "tools"),
        *("max_tokens", "max_completion_tokens", "inputs", "parameters", "grammar", "value", "do_sample"),
    ]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-9, 9) | _NAMES,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(_NAMES, values, max_size=3),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.dictionaries(_NAMES, _VALUES, max_size=3))
def test_any_body_is_read_or_refused(fields):
    served = {"model": "m", "task": "t", "adapters": [], "adapter_root": False}
    served |= {"output": "text", "features": ["completions", "chat", "images"]}
    served["options"] = [*TextGenerationOptions.model_fields, "width"]
    for route, body in [
        ("/v1/chat/completions", {"messages": CHAT["messages"]} | fields),
        ("/v1/chat/completions", {"messages": [fields]}),
        ("/v1/completions", {"prompt": PROMPT} | fields),
        ("/v1/images/generations", {"prompt": PROMPT} | fields),
        ("/predict", {"instances": [CHAT | fields]}),
        ("/predict", {"instances": [{"inputs": PROMPT, "parameters": fields}]}),
    ]:
        call = Call("id", route, served)
        try:
            assert format_of(body, call)(body, call).instances
        except MarulaError as error:
            assert 400 <= error.status < 500
