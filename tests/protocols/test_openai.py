"""The official `openai` client against real servers, with transformers and diffusers as the reference."""

import json
from typing import Literal

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
import torch

from tests import tiny, tiny_diffusion

PROMPT = "The marula tree grows"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is ripe?"}]
# The tokenizer adds the BOS token that the template writes.
RENDERED = "[system] Be brief.\n[user] What is ripe?\n[assistant] "
GREEDY = {"temperature": 0, "max_tokens": 8}
TOOL = {"type": "function", "function": {"name": "pick"}}
SCHEMA = {
    "type": "object",
    "properties": {
        "fruit": {"type": "string", "maxLength": 6},
        "count": {"type": "integer", "minimum": 1, "maximum": 99},
        "eaters": {"type": "array", "items": {"enum": ["goat", "éléphant"]}, "maxItems": 2},
    },
    "required": ["fruit", "count", "eaters"],
    "additionalProperties": False,
}


def client_of(server, key="sesame", route=None):
    """With `route`, every call goes there, as Vertex AI's rawPredict sends it."""

    def redirect(request):
        request.url = request.url.copy_with(path=route or request.url.path)

    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(event_hooks={"request": [redirect]}),
        # Otherwise the client takes a reply of any shape.
        _strict_response_validation=True,
    )


@pytest.fixture(params=[None, "/predict"], ids=["own route", "predict route"])
def either(request, text_server):
    return client_of(text_server, route=request.param)


@pytest.fixture
def client(text_server):
    return client_of(text_server)


def reference_logprobs(folder, prompt, count):
    """For each greedy token: its id, and the log-probabilities of the whole vocabulary."""
    model, ids = tiny.reference_model(folder), tiny.tokenizer()(prompt).input_ids
    for _ in range(count):
        with torch.no_grad():
            logprobs = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
        ids.append(int(logprobs.argmax()))
        yield ids[-1], logprobs


def test_models_lists_the_model_and_its_adapters(client, tiny_llama):
    assert [model.id for model in client.models.list()] == [str(tiny_llama), "one", "two"]


def test_a_model_is_found_by_its_name(client, tiny_llama):
    assert [client.models.retrieve(model.id) for model in client.models.list()] == client.models.list().data
    with pytest.raises(openai.NotFoundError, match="one, two"):
        client.models.retrieve("gpt-4o")


def test_completions_answer_as_transformers(either, tiny_llama):
    prompts = [PROMPT, RENDERED]
    reply = either.completions.create(model=str(tiny_llama), prompt=prompts, n=2, **GREEDY)
    first, second = tiny.reference_texts(tiny_llama, prompts, 8)
    assert [choice.text for choice in reply.choices] == [first, first, second, second]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert {choice.finish_reason for choice in reply.choices} == {"length"}
    read = sum(len(tiny.tokenizer()(prompt).input_ids) for prompt in prompts)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (read, 32)
    assert reply.usage.total_tokens == read + 32


@pytest.mark.parametrize("model", ["", "base", "one", "two"])
def test_model_selects_the_adapter(either, tiny_llama, tiny_adapters, model):
    reply = either.chat.completions.create(model=model, messages=MESSAGES, **GREEDY)
    (expected,) = tiny.reference_texts(tiny_llama, [RENDERED], 8, tiny_adapters.get(model))
    assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", expected)
    assert reply.model == (model or str(tiny_llama))


def test_default_lengths_are_openais(client):
    endless = {"model": "base", "temperature": 0, "extra_body": {"ignore_eos": True}}
    assert client.completions.create(prompt=PROMPT, **endless).usage.completion_tokens == 16
    assert client.chat.completions.create(messages=MESSAGES, **endless).usage.total_tokens == 512
    limited = client.chat.completions.create(messages=MESSAGES, max_completion_tokens=3, **endless)
    assert limited.usage.completion_tokens == 3


def test_streamed_chat_joins_to_the_plain_reply(either):
    request = {"model": "one", "messages": MESSAGES, "n": 3, "seed": 7, "temperature": 1, "max_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 2}
    plain = either.chat.completions.create(**request)
    assert len({choice.message.content for choice in plain.choices}) == 3
    *chunks, last = either.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    # The second request finds the first one's prefix.
    last.usage.prompt_tokens_details = plain.usage.prompt_tokens_details
    assert (last.choices, last.usage) == ([], plain.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in plain.choices:
        pieces = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.delta.role for piece in pieces] == ["assistant"] + [None] * (len(pieces) - 1)
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [
            choice.finish_reason
        ]
        tokens = [entry.token for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
        assert tokens == [entry.token for entry in choice.logprobs.content]


def test_streamed_completion_stops_at_a_stop_string(text_server, tiny_llama):
    # The client's own type for these chunks does not allow the null finish_reason that OpenAI sends too.
    client = openai.OpenAI(base_url=f"{text_server.url}/v1", api_key="sesame")
    (whole,) = tiny.reference_texts(tiny_llama, [PROMPT], 24)
    stop = next(letter for letter in whole[6:] if letter.isascii() and letter not in whole[:6])
    request = {"model": "base", "prompt": PROMPT, "temperature": 0, "max_tokens": 24, "stop": stop}
    chunks = list(client.completions.create(**request, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_logprobs_are_the_models_own(client, tiny_llama):
    expected = list(reference_logprobs(tiny_llama, RENDERED, 8))
    chosen = [float(logprobs[token]) for token, logprobs in expected]
    reply = client.chat.completions.create(
        model="base", messages=MESSAGES, logprobs=True, top_logprobs=3, **GREEDY
    )
    entries = reply.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(chosen, abs=1e-3)
    for entry, (token, logprobs) in zip(entries, expected, strict=True):
        assert entry.token == tiny.tokenizer().decode([token])
        assert entry.bytes == (None if "\ufffd" in entry.token else list(entry.token.encode()))
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(
            logprobs.topk(3)[0].tolist(), abs=1e-3
        )

    legacy = (
        client.completions.create(model="base", prompt=RENDERED, logprobs=2, **GREEDY).choices[0].logprobs
    )
    assert legacy.token_logprobs == pytest.approx(chosen, abs=1e-3)
    assert [
        top[token] for top, token in zip(legacy.top_logprobs, legacy.tokens, strict=True)
    ] == legacy.token_logprobs
    assert legacy.text_offset == [len(RENDERED + "".join(legacy.tokens[:count])) for count in range(8)]


def test_schema_bound_output_always_validates(either):
    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "harvest", "schema": SCHEMA, "strict": True},
    }
    reply = either.chat.completions.create(
        model="two", messages=MESSAGES, response_format=response_format, n=24, seed=1, temperature=1.5
    )
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in reply.choices}) > 12


def test_a_parsed_reply_can_be_sent_back(client):
    class Verdict(pydantic.BaseModel):
        ripe: bool
        colour: Literal["green", "yellow"]

    request = {"model": "base", "response_format": Verdict, "temperature": 0}
    message = client.chat.completions.parse(messages=MESSAGES, **request).choices[0].message
    assert isinstance(message.parsed, Verdict)
    again = client.chat.completions.parse(messages=[*MESSAGES, message, MESSAGES[1]], **request)
    assert isinstance(again.choices[0].message.parsed, Verdict)


def test_json_object_begins_an_object(client):
    request = {"model": "base", "messages": MESSAGES, "response_format": {"type": "json_object"}}
    assert client.chat.completions.create(**request, **GREEDY).choices[0].message.content.lstrip()[0] == "{"


def test_what_asks_for_nothing_is_accepted(client, tiny_llama):
    parts = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, MESSAGES[1]]
    idle = {
        "tools": [],
        "logit_bias": {},
        "store": False,
        "user": "u",
        "stop": None,
        "audio": None,
        "n": None,
    }
    reply = client.chat.completions.create(model="base", messages=parts, **idle, **GREEDY)
    assert [reply.choices[0].message.content] == tiny.reference_texts(tiny_llama, [RENDERED], 8)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0.type"),
        ({"tools": [TOOL, TOOL]}, "tools"),
        ({"tools": [TOOL], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"logit_bias": {"5000": 10}}, "logit_bias"),
        ({"stop_token_ids": [5000]}, "stop_token_ids"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"echo": True}, "echo"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
        ({"store": True}, "store"),
        ({"adapter": "one"}, "adapter"),
        ({"prompt": "Hello"}, "prompt"),
        ({"n": 0}, "n"),
        ({"n": 129}, "n"),
        ({"temperature": -1}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        ({"stream_options": {"include_usage": True}}, "stream_options"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "response_format",
        ),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "word " * 600}]}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages.0.content"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{"id": "1"}]}]},
            "messages.0.tool_calls.0.function",
        ),
    ],
)
def test_chat_refuses_by_name(client, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(model="base", messages=MESSAGES, extra_body=fields)
    assert (refusal.value.param, refusal.value.type) == (param, "invalid_request_error")
    assert "instances" not in refusal.value.body["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"suffix": "."}, "suffix"),
        ({"prompt": [1, 5000]}, "prompt"),
        ({"prompt": [1, "2"]}, "prompt"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [PROMPT, "word " * 600], "n": 2}, "prompt.1"),
    ],
)
def test_completions_refuse_by_name(either, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        either.completions.create(**{"model": "base", "prompt": PROMPT} | fields)
    assert refusal.value.param == param


def test_other_errors_have_their_own_classes(client, text_server, classifier_server):
    with pytest.raises(openai.NotFoundError, match="one, two") as refusal:
        client.completions.create(model="gpt-4o", prompt=PROMPT, stream=True)
    assert refusal.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError) as refusal:
        client_of(text_server, key="wrong").models.list()
    assert refusal.value.type == "authentication_error"
    with pytest.raises(openai.BadRequestError, match="text-generation"):
        client.images.generate(prompt=PROMPT)
    with pytest.raises(openai.BadRequestError, match="text-classification"):
        client_of(classifier_server).chat.completions.create(model="", messages=MESSAGES)
    for prompts in ([PROMPT] * 33, "x" * 2**20):
        with pytest.raises(openai.APIStatusError, match="lower n") as refusal:
            client.completions.create(model="base", prompt=prompts, n=128)
        assert refusal.value.status_code == 413


@pytest.mark.parametrize("route", [None, "/predict"])
def test_images_are_diffusers_own(image_server, image_folder, route):
    reply = client_of(image_server, route=route).images.generate(
        model="base", prompt="a tree", n=2, size="32x48", extra_body={"seed": 5, "steps": 2}
    )
    pipeline = tiny_diffusion.reference_pipeline(image_folder)
    assert [image.seed for image in reply.data] == [5, 6]
    for image in reply.data:
        expected = tiny_diffusion.reference_image(pipeline, "a tree", image.seed, 2, width=32, height=48)
        assert np.abs(tiny_diffusion.pixels(image.b64_json) - expected).max() <= 1


@pytest.mark.parametrize(
    "fields",
    [{"response_format": "url"}, {"size": "large"}, {"size": "33x32"}, {"style": "vivid"}, {"stream": True}],
)
def test_images_refuse_by_name(image_server, fields):
    with pytest.raises(openai.BadRequestError) as refusal:
        client_of(image_server).images.generate(prompt="a tree", **fields)
    assert [refusal.value.param] == list(fields)
