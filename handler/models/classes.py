"""Which class of transformers loads a model, and that class built with no weights."""

import copy
from typing import Any

import torch
import transformers

from ..descriptions import TaskDescription


def model_class(task: TaskDescription, config: Any) -> Any:
    """A multimodal checkpoint loads whole, as its image-text class, unless its text class saved it."""
    sees = (
        "vision_config" in config.sub_configs
        and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        and not any(name.endswith("ForCausalLM") for name in config.architectures or ())
    )
    return getattr(transformers, str((sees and task.image_text_class) or task.auto_class))


def skeleton_of(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """The model on the meta device: its modules and shapes, at no cost in memory."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if hasattr(auto_class, "from_config"):
            return auto_class.from_config(config, trust_remote_code=trust_remote_code)
        return auto_class(config)
