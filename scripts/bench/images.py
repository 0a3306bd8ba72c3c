"""Text-to-image: Marula over HTTP beside the plain diffusers pipeline in this process.

With no --model, both get random weights in the shape of Stable Diffusion 1.5, which take 4 GB of disk.
"""

import io
import time
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from harness import CACHE, Server, parser, report, serve, take_turns
from tokenizers.pre_tokenizers import ByteLevel

from marula.bench.figures import Figures
from marula.devices import choose_device, choose_dtype

PROMPTS = ["a marula tree at dusk", "elephants by a river", "a bowl of yellow fruit", "a carved chair"]


def random_model() -> Path:
    folder = CACHE / "random-stable-diffusion"
    if (folder / "model_index.json").exists():
        return folder
    torch.manual_seed(0)
    letters = sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    text = transformers.CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    diffusers.StableDiffusionPipeline(
        unet=diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512),
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            layers_per_block=2,
            sample_size=512,
        ),
        text_encoder=transformers.CLIPTextModel(text),
        tokenizer=transformers.CLIPTokenizer(
            vocab={token: index for index, token in enumerate(tokens)}, merges=[], model_max_length=77
        ),
        scheduler=diffusers.DPMSolverMultistepScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def plain_pipeline(model: str | Path) -> Any:
    device = choose_device("auto")
    dtype = choose_dtype("auto", device, None)
    pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(model, dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", help="a pipeline's folder or Hub id")
    options.add_argument("--size", type=int, default=256, help="pixels a side (default: 256)")
    options.add_argument("--steps", type=int, default=4, help="denoising steps (default: 4)")
    arguments = options.parse_args()
    model, size, steps = arguments.model or random_model(), arguments.size, arguments.steps
    prompts = [PROMPTS[index % len(PROMPTS)] for index in range(max(1, round(2 * arguments.scale)))]
    pipeline = plain_pipeline(model)
    pipeline("a", width=64, height=64, num_inference_steps=1)

    def plain(_: int) -> Figures:
        started = time.perf_counter()
        for prompt in prompts:
            image = pipeline(prompt, width=size, height=size, num_inference_steps=steps).images[0]
            image.save(io.BytesIO(), "jpeg")
        return {"seconds_per_image": (time.perf_counter() - started) / len(prompts)}

    bodies = [
        {"instances": [{"prompt": each, "width": size, "height": size, "steps": steps}]} for each in prompts
    ]
    with serve(arguments.release, model) as servers:

        def marula(server: Server, _: int) -> Figures:
            figures = server.load(bodies, clients=1)
            return figures | {"seconds_per_image": 1 / figures["items_per_s"]}

        contenders = {name: partial(marula, server) for name, server in servers.items()}
        results = take_turns(contenders | {"diffusers": plain}, arguments.rounds)
    report("images", results, "seconds_per_image", arguments.json)


if __name__ == "__main__":
    main()
