"""Images in chat: 16 clients over HTTP, beside transformers' `generate` in padded batches of 16.

Each request has an image of its own and a short question, and asks for 16 to 112 tokens whatever the model
would end on. A batch of `generate` runs until its longest request is served. Both decode and process the
images in the timed part. Only the tokens asked for are counted.

The model has SmolVLM-256M's shape with random weights, a quarter of its layers, and one tile for each image.
With --model, it is that model as it is.
"""

import base64
import io
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import Server, parser, report, serve, take_turns
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin
from transformers.image_utils import load_image

from marula.bench.figures import Figures
from marula.bench.prose import passage
from marula.devices import choose_device, choose_dtype
from marula.models.processors import load_processor
from marula.storage import Fetcher

CLIENTS = 16
SHAPE = "HuggingFaceTB/SmolVLM-256M-Instruct"

# An image's data URI, a question, and the number of tokens to answer with.
Request = tuple[str, str, int]


def workload(seed: int, count: int) -> list[Request]:
    draw, requests = random.Random(seed), []
    for _ in range(count):
        image = Image.frombytes("RGB", (40, 30), draw.randbytes(3600)).resize((640, 480))
        image.save(file := io.BytesIO(), "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        requests.append((url, passage(draw, draw.randint(8, 40)), draw.randint(16, 112)))
    return requests


def write_small_model(folder: Path) -> Path:
    config, processor = AutoConfig.from_pretrained(SHAPE), AutoProcessor.from_pretrained(SHAPE)
    for part in (config.text_config, config.vision_config):
        part.num_hidden_layers = round(part.num_hidden_layers / 4)
    processor.image_processor.size = processor.image_processor.max_image_size
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def chat(image: dict[str, object], question: str) -> list[dict[str, object]]:
    return [{"role": "user", "content": [image, {"type": "text", "text": question}]}]


def main(scratch: Path) -> None:
    options = parser(__doc__)
    options.add_argument("--model")
    options.add_argument("--precision", default="auto")
    arguments = options.parse_args()
    folder = Fetcher().model(arguments.model) if arguments.model else write_small_model(scratch)
    count, device = round(32 * arguments.scale), choose_device("auto")
    dtype = choose_dtype(arguments.precision, device, "bfloat16")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype).to(device)
    processor = load_processor(folder, model.config.model_type)
    processor.tokenizer.padding_side = "left"

    @torch.inference_mode()
    def generate(requests: list[Request]) -> Figures:
        started = time.perf_counter()
        for first in range(0, len(requests), CLIENTS):
            urls, questions, lengths = zip(*requests[first : first + CLIENTS], strict=True)
            chats = [chat({"type": "image"}, question) for question in questions]
            # SmolVLM's own method needs its video processor.
            texts = ProcessorMixin.apply_chat_template(processor, chats, add_generation_prompt=True)
            images = [[load_image(url)] for url in urls]
            inputs = processor(text=texts, images=images, padding=True, return_tensors="pt").to(device, dtype)
            tokens = model.generate(**inputs, max_new_tokens=max(lengths), do_sample=False, eos_token_id=None)
            processor.batch_decode(tokens[:, -max(lengths) :])
        return {"tokens_per_s": sum(length for *_, length in requests) / (time.perf_counter() - started)}

    def marula(server: Server, requests: list[Request]) -> Figures:
        instances = [
            {"messages": chat({"type": "image_url", "image_url": {"url": url}}, question)}
            | {"max_tokens": length, "temperature": 0, "ignore_eos": True}
            for url, question, length in requests
        ]
        return server.load([{"instances": [instance]} for instance in instances], CLIENTS)

    with serve(arguments.release, folder, "--precision", str(dtype).removeprefix("torch.")) as servers:
        ways = {name: partial(marula, server) for name, server in servers.items()}
        contenders = {}
        for name, way in (ways | {"generate, batches of 16": generate}).items():
            way([(url, question, 4) for url, question, _ in workload(1000, 2)])
            contenders[name] = lambda number, way=way: way(workload(number, count))
        results = take_turns(contenders, arguments.rounds)
    report("vision", results, "tokens_per_s", arguments.json)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
