"""Which class of transformers loads a model, and that class built with no weights."""

import copy
import re
from collections.abc import Collection
from typing import Any

import torch
import transformers

from ..descriptions import TaskDescription

_VISION_TOWER = re.compile("vision|visual|image")


def model_class(task: TaskDescription, config: Any, tensors: Collection[str] = ()) -> Any:
    """A multimodal checkpoint loads whole, as its image-text class, unless only its text part was saved.

    `tensors` are the names in the checkpoint, where they are known.
    """
    if task.encoder_class and not config.is_encoder_decoder:
        return getattr(transformers, task.encoder_class)
    if task.text_encoder_class and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING:
        return getattr(transformers, task.text_encoder_class)
    plain = getattr(transformers, str(task.auto_class))
    if not (task.image_text_class and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        return plain
    if tensors:
        sees = any(map(_VISION_TOWER.search, tensors))
    else:
        sees = not any(name.endswith("ForCausalLM") for name in config.architectures or ())
    if not sees and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return plain
    return getattr(transformers, task.image_text_class)


def skeleton_of(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """The model on the meta device: its modules and shapes, at no cost in memory."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if hasattr(auto_class, "from_config"):
            return auto_class.from_config(config, trust_remote_code=trust_remote_code)
        return auto_class(config)
