"""A chat with images, as transformers' own loader and processor make it into a model's inputs."""

import base64
import copy
import io
from pathlib import Path
from typing import Any

from PIL import Image
from transformers.image_utils import load_image

from ...messages import Json
from ...models.processors import has_processor, load_image_processor, load_processor
from ...models.spec import ModelSpec
from .files import SourceFiles


def sample_chat() -> list[Json]:
    # A wide image, of which a processor makes few tiles.
    gradients = [
        Image.linear_gradient("L"),
        Image.radial_gradient("L"),
        Image.linear_gradient("L").rotate(90),
    ]
    Image.merge("RGB", gradients).resize((256, 64)).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is in this picture?"}]
    return [{"role": "user", "content": parts}]


def source_processor(spec: ModelSpec, adapter: Path | None, files: SourceFiles) -> Any:
    trust = {"trust_remote_code": spec.settings.trust_remote_code}
    own = (
        {"image_processor": load_image_processor(adapter, **trust)}
        if adapter and has_processor(adapter)
        else {}
    )
    # A processor may add tokens to its tokenizer.
    tokenizer = copy.deepcopy(files.tokenizer)
    return load_processor(spec.folder, files.config.model_type, tokenizer=tokenizer, **own | trust)


def without_images(messages: list[Json]) -> tuple[list[Json], list[str]]:
    """The messages as a chat template takes them, and the URLs of their images."""
    urls = []

    def marked(part: Json) -> Json:
        if part.get("type") != "image_url":
            return part
        urls.append(url if isinstance(url := part["image_url"], str) else url["url"])
        return {"type": "image"}

    return [
        turn | {"content": list(map(marked, turn["content"]))} if isinstance(turn["content"], list) else turn
        for turn in messages
    ], urls


def model_inputs(processor: Any, text: str, urls: list[str]) -> Any:
    """As the processor's `apply_chat_template` gives them for the rendered `text`."""
    if not all(url.startswith("data:image/") for url in urls):
        raise ValueError("give each image as a data URI")
    bos = processor.tokenizer.bos_token
    images = {"images": [list(map(load_image, urls))]} if urls else {}
    special = not (bos and text.startswith(bos))
    return processor(text=[text], **images, add_special_tokens=special, return_tensors="pt")
