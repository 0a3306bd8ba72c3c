"""The text-generation workloads: which model gets which requests, and who is timed on them."""

import functools
import random
from dataclasses import dataclass, field, replace
from typing import Any

import prepare
import random_models
from tokenizers import Tokenizer

from marula.bench.prose import passage

MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# They ask for new text. A model that merely went on with the prompt would repeat it, which is easy to draft.
_ASKS = ("What should they do next?", "Write a poem about this.", "Explain why that matters.", "Any advice?")
_SCHEMA = {
    "type": "object",
    "properties": {"who": {"type": "string"}, "summary": {"type": "string"}, "people": {"type": "integer"}},
    "required": ["who", "summary", "people"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Workload:
    # The first is compared with each of the others.
    contenders: str
    model: str = MEDIUM
    requests: int = 32
    clients: int = 16
    prompt_tokens: tuple[int, int] = (24, 200)
    output_tokens: tuple[int, int] = (16, 112)
    # How many, their rank and their target modules.
    adapters: tuple[int, int, str] | None = None
    system_tokens: int = 0
    repeats_prompt: bool = False
    in_one_request: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    by: str = "tokens_per_s"

    def instances(self, seed: str) -> list[dict[str, Any]]:
        """New text for each seed, in the same lengths. Each pair of requests has the mean lengths, so that
        the first few are a fair sample."""
        draw, lengths = random.Random(seed), random.Random(0)
        systems = [
            self._text(draw, self.system_tokens) for _ in range(self.adapters[0] if self.adapters else 1)
        ]
        instances = []
        for number in range(self.requests):
            if number % 2 == 0:
                sizes = [lengths.randint(*span) for span in (self.prompt_tokens, self.output_tokens)]
            else:
                sizes = [sum(self.prompt_tokens) - sizes[0], sum(self.output_tokens) - sizes[1]]
            owner = number % len(systems)
            instance = {"prompt": self._prompt(draw, sizes[0], systems[owner]), "max_tokens": sizes[1]}
            instance |= {"adapter": f"lora{owner}"} if self.adapters else {}
            instances.append(instance | {"temperature": 0, "ignore_eos": True} | self.options)
        return instances

    def _text(self, draw: random.Random, tokens: int) -> str:
        if random_models.is_random(self.model):
            return random_models.words(self.model, draw, tokens)
        tokenizer = _tokenizer(self.model)
        return tokenizer.decode(tokenizer.encode(passage(draw, tokens)).ids[:tokens])

    def _prompt(self, draw: random.Random, tokens: int, system: str) -> str:
        tokenizer = _tokenizer(self.model)
        if tokenizer.token_to_id("<|im_start|>") is None:
            return (system and f"{system} ") + self._text(draw, tokens)
        turn = "<|im_start|>user\n{}\n{}<|im_end|>\n<|im_start|>assistant\n"
        if self.repeats_prompt:
            text, ask = (
                self._text(draw, tokens),
                "Repeat the text above in full, and fix any spelling mistakes.",
            )
            return turn.format(text, ask) + " ".join(text.split()[:4])
        ask = draw.choice(_ASKS)
        text = self._text(draw, max(1, tokens - len(tokenizer.encode(turn.format("", ask)))))
        return (system and f"<|im_start|>system\n{system}<|im_end|>\n") + turn.format(text, ask)


@functools.cache
def _tokenizer(model: str) -> Tokenizer:
    return Tokenizer.from_file(str(prepare.folder(model) / "tokenizer.json"))


_chat = Workload("marula openvino llama.cpp generate-bf16 generate-float32 continuous garden")
_solo = replace(_chat, clients=1)
_one_token = replace(_solo, prompt_tokens=(1, 1), output_tokens=(1, 1))
_four_bit = "marula-awq marula-gptq marula-bf16 marula"

TARGETED = {
    "chat": _chat,
    "solo": replace(
        _solo, contenders="marula openvino openvino-stateful llama.cpp generate-bf16 generate-float32"
    ),
    "fleet": Workload(
        "marula openvino generate", requests=64, adapters=(8, 16, "all-linear"), system_tokens=512
    ),
    "rewrite": Workload(
        "marula openvino openvino-lookup",
        requests=2,
        clients=1,
        prompt_tokens=(300, 300),
        output_tokens=(300, 300),
        repeats_prompt=True,
    ),
    "int8": replace(_chat, contenders="marula-int8 openvino-int8"),
    "int4-solo": replace(_solo, contenders=_four_bit),
    "int4-chat": replace(_chat, contenders=_four_bit),
    "hosts": replace(_chat, contenders="marula marula-embedded"),
    "overhead": replace(_one_token, contenders="marula marula-embedded", by="latency_p50_ms"),
    "start": replace(_one_token, contenders="marula generate", requests=1, by="start_s"),
    "memory": replace(_chat, contenders="marula budget", by="peak_mb"),
}

_small = Workload("marula generate", SMALL, requests=16, prompt_tokens=(24, 72), output_tokens=(8, 40))
_few = replace(_small, requests=4, clients=4, prompt_tokens=(24, 24), output_tokens=(4, 12))

# What was not tuned for, beside plain transformers. Each takes seconds.
WIDE = {
    "gpt2": replace(_small, model="openai-community/gpt2"),
    "135m": _small,
    "long-prompt": replace(_small, requests=1, prompt_tokens=(4000, 4000), output_tokens=(16, 16)),
    "64-clients": replace(_small, requests=64, clients=64, prompt_tokens=(24, 32), output_tokens=(8, 24)),
    "sampling": replace(
        _small, options={"temperature": 0.8, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.1}
    ),
    # transformers cannot bind its output to a schema, so it writes freely.
    "schema": replace(_small, options={"json_schema": _SCHEMA, "ignore_eos": False}),
    "100-adapters": replace(
        _small,
        requests=100,
        prompt_tokens=(24, 24),
        output_tokens=(4, 12),
        adapters=(100, 8, r".*\.[qv]_proj"),
    ),
    "1000-instances": Workload(
        "marula-plain generate",
        "distilbert/distilgpt2",
        requests=1000,
        clients=64,
        prompt_tokens=(2, 6),
        output_tokens=(1, 3),
        in_one_request=True,
    ),
    "8bit": replace(_few, contenders="marula-8bit generate-8bit"),
    "4bit": replace(_few, contenders="marula-4bit generate-4bit"),
    "streaming": replace(_small, contenders="marula marula-plain generate"),
    "openai": replace(_small, contenders="marula-completions marula-chat marula generate"),
}

FAMILIES = {
    "qwen3.5": Workload("marula generate", "random:qwen3.5-110m"),
    "qwen3-moe": Workload("marula generate", "random:qwen3-moe-330m"),
    "granite": Workload("marula marula-llama generate", "random:granite-135m"),
}
WORKLOADS = TARGETED | WIDE | FAMILIES
