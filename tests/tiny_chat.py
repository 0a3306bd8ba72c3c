"""Small chat templates in each family's format, and a tiny model that knows one conversation by heart."""

import torch
from transformers import AutoModelForCausalLM

from tests import tiny

_MARKERS = """<|im_start|> <|im_end|> [INST] [/INST] [TOOL_CALLS] [ARGS] [THINK] [/THINK] <|eot_id|> <|turn>
<turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|tool_response> <|"|> <|start|> <|end|> <|channel|>
<|message|> <|constrain|> <|call|> <|return|> <|tool_call_start|> <|tool_call_end|> <|eom|>"""
# Qwen's tokenizers have these as added tokens that are not special.
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


def _template(
    call, start="<|im_start|>assistant\n", end="<|im_end|>", think=("", ""), calls=("", "", ""), header=""
):
    """`call` writes the function `f`, and `calls` stands before, between and after the calls of a turn."""
    before, separator, after = calls
    thought = "{% if m.reasoning_content %}" + "{{ m.reasoning_content }}".join(think) + "{% endif %}"
    return "".join(
        [
            "{% for t in tools or [] %}[{{ t.function.name }}]{% endfor %}",
            "{% for m in messages %}{% if m.role != 'assistant' %}{{ m.role }}: {{ m.content }};{% else %}",
            start,
            thought if think[0] else "",
            "{% if m.content %}" + header + "{{ m.content }}{% endif %}",
            "{% if m.tool_calls %}" + before + "{% for c in m.tool_calls %}{% set f = c.function %}" + call,
            "{{ '' if loop.last else '" + separator + "' }}{% endfor %}" + after + "{% endif %}",
            end + "{% endif %}{% endfor %}",
            "{% if add_generation_prompt %}" + start + "{% endif %}",
        ]
    )


def _each(before, after):
    return (
        "{% for k, v in f.arguments.items() %}"
        + before
        + "{{ v if v is string else v | tojson }}"
        + after
        + "{% endfor %}"
    )


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_THINK = ("<think>\n", "\n</think>\n\n")
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ONE_CALL = "{% if not loop.first %}{{ raise_exception('one call a turn') }}{% endif %}"

TEMPLATES = {
    "Hermes": _template(f"<tool_call>\n{_JSON}\n</tool_call>", think=_THINK, calls=("", "\\n", "")),
    "Qwen XML": _template(
        "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}<parameter={{ k }}>\n"
        "{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        think=_THINK,
    ),
    "GLM": _template(
        "<tool_call>{{ f.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>", "</arg_value>")
        + "</tool_call>",
        think=_THINK,
    ),
    "Mistral": _template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "[/INST]", "</s>", ("[THINK]", "[/THINK]")
    ),
    "Mistral's list": _template(
        "{% if c.id | length != 9 %}{{ raise_exception('ids have 9 letters') }}{% endif %}" + _JSON,
        "[/INST]",
        "</s>",
        calls=("[TOOL_CALLS] [", ", ", "]"),
    ),
    "Gemma 4": _GEMMA_VALUE
    + _template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        "<|turn>model\n",
        "{{ '<|tool_response>' if m.tool_calls else '<turn|>' }}",
        ("<|channel>thought\n", "\n<channel|>"),
    ),
    "Harmony": _template(
        _ONE_CALL
        + " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        "<|start|>assistant",
        "{{ '<|call|>' if m.tool_calls else '<|return|>' }}",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        header="<|channel|>final<|message|>",
    ),
    "Llama 3": _template(_ONE_CALL + _JSON.replace('"arguments"', '"parameters"'), end="<|eot_id|>"),
    "LFM2": _template(
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
        "{{ '' if loop.last else ', ' }}{% endfor %})",
        calls=("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
    ),
    "DeepSeek's DSML": _template(
        '<@invoke name="{{ f.name }}">\n'
        + _each('<@parameter name="{{ k }}" string="?">', "</@parameter>\n")
        + "</@invoke>",
        calls=("<@calls>\n", "\\n", "\n</@calls>"),
    ).replace("@", "\uff5cDSML\uff5c "),
    "Muse": _template(
        ' to={{ f.name }}<|message|><atem:function_calls>\n<atem:invoke name="{{ f.name }}">\n'
        + _each('<atem:parameter name="{{ k }}">', "</atem:parameter>\n")
        + "</atem:invoke>\n</atem:function_calls>",
        "<|start|>assistant",
        think=(" to=self<|message|>", "<|eom|><|start|>assistant"),
        calls=("", "<|eom|><|start|>assistant", ""),
        header=" to=user<|message|>",
    ),
    "MiniCPM": _template(
        '<function name="{{ f.name }}">'
        + _each('<param name="{{ k }}"><![CDATA[', "]]></param>")
        + "</function>"
    ),
}


def tokenizer(template, markers=True):
    """Without `markers`, the template's markers are spelled out in ordinary tokens."""
    made = tiny.tokenizer()
    if markers:
        made.add_tokens(_MARKERS.split(), special_tokens=True)
        made.add_tokens(TAGS)
    made.chat_template = template
    return made


WEATHER = {
    "name": "weather",
    "description": "The weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Harare", "Maun"]}},
        "required": ["city"],
        "additionalProperties": False,
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = {"role": "user", "content": "Is it hot?"}
CALLING = {
    "role": "assistant",
    "reasoning_content": "I must look.",
    "content": "",
    "tool_calls": [
        {"function": {"name": "weather", "arguments": {"city": city}}} for city in ("Harare", "Maun")
    ],
}
RESULTS = [{"role": "tool", "content": "21"}, {"role": "tool", "content": "38"}]
ANSWER = {"role": "assistant", "reasoning_content": "Maun is.", "content": "Only in Maun."}
GUESS = {"role": "assistant", "reasoning_content": "No tools.", "content": "I cannot say."}


def fine_tune(folder):
    """Save a model that answers as above. Its configs keep the base's end token, which it never writes."""
    tokens = tokenizer(TEMPLATES["Hermes"])
    tiny.causal_lm(folder, vocab_size=len(tokens), initializer_range=0.02)
    model = AutoModelForCausalLM.from_pretrained(folder)
    chats = [([QUESTION, CALLING, *RESULTS, ANSWER], TOOLS), ([QUESTION, GUESS, QUESTION, GUESS], None)]
    texts = [tokens.apply_chat_template(chat, tools=tools, tokenize=False) for chat, tools in chats]
    batch = tokens(texts, add_special_tokens=False, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)
    for _ in range(120):
        optimizer.zero_grad()
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokens.save_pretrained(folder)
    return folder
