"""transformers' processor of a multimodal model, for images alone, and with no need of torchvision."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from ..weights.configs import read_config

# The families that take images. Others may attend to an image in their own way, which would go unnoticed.
MODEL_TYPES = (
    *("gemma3", "gemma4", "idefics3", "llava", "mistral3", "smolvlm"),
    *("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
_FILES = ("processor_config.json", "preprocessor_config.json")
_PIXTRAL = "transformers.models.pixtral"


def has_processor(folder: Path) -> bool:
    return "image_processor" in read_config(folder / _FILES[0]) or (folder / _FILES[1]).is_file()


def load_processor(folder: Path, model_type: str, **options: Any) -> Any:
    """`options` go to `from_pretrained`."""
    named = (read_config(folder / name).get("processor_class") for name in _FILES)
    kind = processor_class(next(filter(None, named), None) or PROCESSOR_MAPPING_NAMES[model_type])
    # The parts for video and sound are given as False, since transformers loads any that is None.
    unused = dict.fromkeys(set(kind.get_attributes()) - {"tokenizer", "image_processor"}, False)
    return kind.from_pretrained(folder, **unused | options)


def load_image_processor(folder: Path, **options: Any) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(folder, **options)


def save_image_processor(image_processor: Any, folder: Path) -> None:
    """In place of the folder's own. Where processor_config.json has one, transformers reads that."""
    image_processor.save_pretrained(folder)
    if "image_processor" in (config := read_config(folder / _FILES[0])):
        config["image_processor"] = read_config(folder / _FILES[1])
        (folder / _FILES[0]).write_text(json.dumps(config, indent=2), encoding="utf-8")


def processor_class(name: str) -> Any:
    """A subclass that does without the parts for video and sound."""
    if name == "PixtralProcessor" and not is_torchvision_available():
        kind = _pixtral_processor()
    else:
        kind = getattr(transformers, name)
    if name == "SmolVLMProcessor":
        # It insists on the package num2words, with which it only counts a video's frames.
        module = vars(sys.modules[kind.__module__])
        module["num2words"] = module["num2words"] or _no_num2words
    return type(name, (kind,), {"check_argument_for_proper_class": lambda *_: None})


def _pixtral_processor() -> Any:
    """It imports one function from the torchvision image processor, which the Pillow one has too."""
    name = f"{_PIXTRAL}.image_processing_pixtral"
    sys.modules[name] = importlib.import_module(f"{_PIXTRAL}.image_processing_pil_pixtral")
    try:
        return importlib.import_module(f"{_PIXTRAL}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[name]


def _no_num2words(number: int) -> str:
    raise ImportError("SmolVLM needs num2words for videos. Install it with: pip install num2words")
