"""seq2seq: 16 clients over HTTP, beside transformers' `generate` in padded batches of 16 in this process.

Each request has 24 to 200 tokens of English, and asks for 16 to 112 tokens whatever the model would end on.
A batch of `generate` runs until its longest request is served. Only the tokens asked for are counted.
"""

import random
import time
from functools import partial
from typing import Any

import torch
from harness import Server, parser, report, serve, take_turns
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from marula.bench.figures import Figures
from marula.bench.prose import passage
from marula.devices import choose_device, choose_dtype

CLIENTS = 16


def workload(tokenizer: Any, seed: int, count: int) -> list[tuple[str, int]]:
    """Prompts, each with the number of tokens that it asks for."""
    draw, requests = random.Random(seed), []
    for _ in range(count):
        tokens = tokenizer(f"summarize: {passage(draw, 200)}").input_ids[: draw.randint(24, 200) - 1]
        requests.append((tokenizer.decode(tokens, skip_special_tokens=True), draw.randint(16, 112)))
    return requests


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default="google/flan-t5-small")
    options.add_argument("--precision", default="auto")
    options.add_argument("--beams", type=int, default=1)
    arguments = options.parse_args()
    count, device = round(32 * arguments.scale), choose_device("auto")
    dtype = choose_dtype(arguments.precision, device, None)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSeq2SeqLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, num_beams=arguments.beams)

    @torch.inference_mode()
    def generate(requests: list[tuple[str, int]]) -> Figures:
        started = time.perf_counter()
        for first in range(0, len(requests), CLIENTS):
            prompts, lengths = zip(*requests[first : first + CLIENTS], strict=True)
            inputs = tokenizer(list(prompts), padding=True, return_tensors="pt").to(device)
            tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=max(lengths), do_sample=False))
        return {"tokens_per_s": sum(length for _, length in requests) / (time.perf_counter() - started)}

    with serve(arguments.release, arguments.model, "--precision", arguments.precision) as servers:

        def marula(server: Server, requests: list[tuple[str, int]]) -> Figures:
            shared = {"temperature": 0, "ignore_eos": True, "num_beams": arguments.beams}
            instances = [shared | {"prompt": prompt, "max_tokens": length} for prompt, length in requests]
            return server.load([{"instances": [instance]} for instance in instances], CLIENTS)

        ways = {name: partial(marula, server) for name, server in servers.items()}
        contenders = {}
        for name, way in (ways | {"generate, batches of 16": generate}).items():
            way([("Warm up.", 4)] * CLIENTS)
            contenders[name] = lambda number, way=way: way(workload(tokenizer, number, count))
        results = take_turns(contenders, arguments.rounds)
    report("seq2seq", results, "tokens_per_s", arguments.json)


if __name__ == "__main__":
    main()
