"""Whatever shape a template expects, nothing that a client sent is dropped from the prompt."""

import pytest

from marula.errors import BadRequest
from marula.tasks.generation_options import TextGenerationOptions
from marula.text.chat_template import ChatTemplate
from tests import tiny, tiny_chat
from tests.tiny_chat import QUESTION, TEMPLATES, TOOLS

CALLS = [
    {"id": f"call_{city}_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    for city, arguments in (("a", '{"city": "Harare"}'), ("b", '{"city": "Maun"}'))
]
HISTORY = [
    QUESTION,
    {"role": "assistant", "content": None, "tool_calls": CALLS, "refusal": None, "provider_fields": {"a": 1}},
    {"role": "tool", "tool_call_id": "call_a_1", "content": "21 degrees"},
    {"role": "tool", "tool_call_id": "call_b_1", "content": [{"type": "text", "text": "38 degrees"}]},
]
NO_TOOL_ROLE = "{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}"


def rendered(template, messages):
    checked = TextGenerationOptions(messages=messages).messages
    turns = [message.model_dump(exclude_none=True) for message in checked]
    return ChatTemplate(tiny_chat.tokenizer(template)).render(turns, TOOLS)


@pytest.mark.parametrize("name", [*TEMPLATES, tiny.CHAT_TEMPLATE, NO_TOOL_ROLE])
def test_calls_and_results_reach_the_prompt(name):
    text = rendered(TEMPLATES.get(name, name), HISTORY)
    order = ["Harare", "Maun", "21 degrees", "38 degrees"]
    if name in ("Harmony", "Llama 3"):
        order = ["Harare", "21 degrees", "Maun", "38 degrees"]
    assert sorted(order, key=text.index) == order


def test_text_beside_reasoning_and_calls_reaches_a_template_that_takes_only_one():
    refuses = (
        "{% for m in messages if m.tool_calls and m.content and m.thinking %}"
        "{{ raise_exception('not both') }}{% endfor %}"
    )
    turn = HISTORY[1] | {"content": "I will look.", "reasoning_content": "Two cities."}
    text = rendered(refuses + TEMPLATES["Hermes"], [QUESTION, turn, *HISTORY[2:]])
    assert text.index("Two cities.") < text.index("I will look.") < text.index("Harare")


def test_an_earlier_refusal_is_the_assistants_text():
    turn = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]}
    assert "I will not." in rendered(TEMPLATES["Hermes"], [QUESTION, turn, QUESTION])


def test_calls_that_share_an_id_are_all_shown():
    turn = HISTORY[1] | {"tool_calls": [call | {"id": "same"} for call in CALLS]}
    text = rendered(TEMPLATES["Llama 3"], [QUESTION, turn, *HISTORY[2:]])
    assert text.index("Harare") < text.index("21 degrees") < text.index("Maun") < text.index("38 degrees")


@pytest.mark.parametrize("content", ["Be brief.", [{"type": "text", "text": "Be brief."}]])
def test_a_template_that_loops_over_parts_gets_parts(content):
    loops = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}|{% endfor %}"
    assert rendered(loops, [{"role": "developer", "content": content}, QUESTION]) == "Be brief.|Is it hot?|"


@pytest.mark.parametrize(
    "template", ["{{ raise_exception('no') }}", "{{ messages[0].content + 1 }}", "{% if"]
)
def test_a_template_that_fails_is_blamed(template):
    with pytest.raises(BadRequest, match="the model's chat template fails"):
        rendered(template, [QUESTION])


@pytest.mark.parametrize(("name", "end"), [("Hermes", "<|im_end|>"), ("Harmony", "<|return|>")])
def test_a_turn_ends_where_the_template_ends_it(name, end):
    tokenizer = tiny_chat.tokenizer(TEMPLATES[name])
    assert set(tokenizer.convert_ids_to_tokens(ChatTemplate(tokenizer).end_tokens)) == {"</s>", end}
    spelled_out = ChatTemplate(tiny_chat.tokenizer(TEMPLATES[name], markers=False))
    assert (spelled_out.end_tokens, spelled_out.end_strings) == ({2}, [end])
