"""The `openai` client as an agent uses it, against a model that has learnt to think and to call a tool."""

import json

import openai
import pydantic
import pytest

from marula import cli
from tests import tiny, tiny_chat
from tests.protocols.test_openai import client_of
from tests.servers import serve
from tests.tiny_chat import ANSWER, CALLING, GUESS, QUESTION, TOOLS, WEATHER

TEMPERATURES = {"Harare": "21", "Maun": "38"}
ROUTES = pytest.mark.parametrize("route", [None, "/predict"], ids=["own route", "predict route"])
STREAMS = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def server(agent_folder, tmp_path_factory):
    adapter = tiny.lora(agent_folder, tmp_path_factory.mktemp("xml"))
    # As a processor saves it.
    (adapter / "chat_template.json").write_text(
        json.dumps({"chat_template": tiny_chat.TEMPLATES["Qwen XML"]})
    )
    with serve(
        agent_folder, "--backend", "embedded", "--precision", "float32", f"--adapter=xml={adapter}"
    ) as running:
        yield running


def chat(client, stream, **request):
    request = {"model": "base", "max_tokens": 200} | request
    if not stream:
        return client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as events:
        return events.get_final_completion().choices[0]


def respond(client, stream, **request):
    if not stream:
        return client.responses.create(model="base", **request)
    with client.responses.stream(model="base", **request) as events:
        seen = list(events)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    response = seen[-1].response
    assert (
        "".join(each.delta for each in seen if each.type == "response.output_text.delta")
        == response.output_text
    )
    assert [each.item.id for each in seen if each.type.endswith("item.done")] == [
        i.id for i in response.output
    ]
    return response


@STREAMS
def test_a_fine_tune_stops_at_the_end_of_its_turn(server, stream):
    choice = chat(client_of(server), stream, messages=[QUESTION])
    assert (choice.message.content, choice.finish_reason) == (GUESS["content"], "stop")
    assert choice.message.reasoning_content == GUESS["reasoning_content"]


def test_the_predict_command_prints_reasoning_apart(server, capsys):
    with pytest.raises(SystemExit):
        cli.main(["predict", "--chat", "--stream", QUESTION["content"], "--url", server.url])
    assert capsys.readouterr() == (f"{GUESS['content']}\n", f"{GUESS['reasoning_content']}\n")


@ROUTES
@STREAMS
def test_a_tool_loop_on_chat(server, route, stream):
    client, messages = client_of(server, route=route), [QUESTION]
    choice = chat(client, stream, messages=messages, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert choice.message.reasoning_content == CALLING["reasoning_content"]
    messages.append(choice.message)
    for call in choice.message.tool_calls:
        city = json.loads(call.function.arguments)["city"]
        messages.append({"role": "tool", "tool_call_id": call.id, "content": TEMPERATURES[city]})
    assert len({message["tool_call_id"] for message in messages[2:]}) == 2
    choice = chat(client, stream, messages=messages, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER["content"])


@ROUTES
@STREAMS
def test_a_tool_loop_on_responses(server, route, stream):
    client, tools = client_of(server, route=route), [{"type": "function", "strict": False} | WEATHER]
    first = respond(client, stream, input=QUESTION["content"], tools=tools, store=False)
    assert [item.type for item in first.output] == ["reasoning", "function_call", "function_call"]
    assert first.output[0].content[0].text == CALLING["reasoning_content"]
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": TEMPERATURES[city]}
        for call in first.output[1:]
        for city in json.loads(call.arguments).values()
    ]
    second = respond(client, stream, input=[QUESTION, *first.output, *results], tools=tools)
    assert (second.status, second.output_text) == ("completed", ANSWER["content"])
    assert second.usage.input_tokens_details.cached_tokens >= 32
    assert 0 < second.usage.output_tokens_details.reasoning_tokens < second.usage.output_tokens


def test_tool_choice_and_parallel_calls(server):
    def cities(**request):
        message = chat(client_of(server), False, messages=[QUESTION], tools=TOOLS, **request).message
        return [json.loads(call.function.arguments)["city"] for call in message.tool_calls or ()]

    named = {"type": "function", "function": {"name": "weather"}}
    assert cities(tool_choice="required") == ["Harare", "Maun"]
    assert cities(parallel_tool_calls=False) == cities(tool_choice=named) == ["Harare"]
    assert cities(tool_choice="none") == []


def test_an_adapter_calls_in_the_format_of_its_own_template(server):
    instance = {"messages": [QUESTION], "tools": TOOLS, "tool_choice": "required", "adapter": "xml"}
    # It has learnt nothing, so it is kept from thinking without end.
    think = tiny_chat.tokenizer("").convert_tokens_to_ids("<think>")
    instance |= {"parallel_tool_calls": False, "logit_bias": {think: -100}, "logprobs": 0}
    [prediction] = server.predict([instance])
    assert "<parameter=city>" in "".join(entry["token"] for entry in prediction["logprobs"])
    assert json.loads(prediction["tool_calls"][0]["function"]["arguments"])["city"] in TEMPERATURES


def test_responses_follow_a_schema_after_reasoning(server):
    class Verdict(pydantic.BaseModel):
        hot: bool

    response = client_of(server).responses.parse(model="base", input=[QUESTION], text_format=Verdict)
    assert response.output[0].content[0].text == GUESS["reasoning_content"]
    assert isinstance(response.output_parsed, Verdict)
    cut = respond(client_of(server), True, input=[QUESTION], max_output_tokens=4)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"store": True}, "store"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"max_output_tokens": 9999}, "max_output_tokens"),
    ],
)
def test_responses_refuse_by_name(server, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        client_of(server).responses.create(**{"model": "base", "input": "Hello"} | fields)
    assert refusal.value.param == param
