"""Chat with tools declared, beside chat without: 16 streaming clients, and prompts of equal length.

The model gets a chat template that takes tools. The plain chat has, as its system message, the very text that
the template makes of the tools, so both read the same tokens and only rendering and parsing differ.
"""

import json
import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from harness import parser, report, serve, take_turns
from transformers import AutoModelForCausalLM, AutoTokenizer

from marula.bench.figures import Figures
from marula.bench.prose import passage

CLIENTS = 16
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}, "limit": {"type": "integer"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"Search the {name}.", "parameters": PARAMETERS},
    }
    for name in ("web", "files", "mail", "calendar")
]


def bodies(with_tools: bool, number: int, count: int) -> list[dict[str, Any]]:
    """Each contender has its own `cache_salt`, or the second would find the first one's prompts cached."""
    draw = random.Random(number)
    system = [] if with_tools else [{"role": "system", "content": json.dumps(TOOLS)}]
    shared = {"max_tokens": 96, "temperature": 0, "ignore_eos": True, "cache_salt": str(with_tools)}
    shared |= {
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": TOOLS if with_tools else [],
    }
    return [
        shared | {"messages": [*system, {"role": "user", "content": passage(draw, 60)}]} for _ in range(count)
    ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options.add_argument("--precision", default="auto")
    arguments = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_pretrained(arguments.model).save_pretrained(folder)
        AutoTokenizer.from_pretrained(arguments.model).save_pretrained(folder)
        Path(folder, "chat_template.jinja").write_text(TEMPLATE)
        with serve(None, folder, "--precision", arguments.precision) as servers:
            [server] = servers.values()

            def chat(with_tools: bool, number: int, count: int = round(48 * arguments.scale)) -> Figures:
                return server.load(bodies(with_tools, number, count), CLIENTS, "/v1/chat/completions")

            contenders = {"no tools": partial(chat, False), "4 tools": partial(chat, True)}
            for contender in contenders.values():
                contender(-100, CLIENTS)
            results = take_turns(contenders, arguments.rounds)
    report("tools", results, "tokens_per_s", arguments.json)


if __name__ == "__main__":
    main()
