"""Setting a model, or an adapter, up to take images in a chat."""

import copy
import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..engine.paged_engine import PagedEngine
from ..engine.sequence import Engine
from ..errors import ModelError
from ..models.files import explained
from ..models.processors import has_processor, load_image_processor, load_processor
from ..text.image_prompts import NO_TOWER, ImagePrompts
from ..text.image_store import ImageStore
from .base import ModelSpec

log = logging.getLogger(__name__)


def image_prompts(model: Any, engine: Engine, spec: ModelSpec) -> ImagePrompts | str:
    """What takes the model's images, or the reason why it takes none."""
    if not hasattr(model, "get_image_features") and not hasattr(model.base_model, "get_image_features"):
        return NO_TOWER
    if not isinstance(engine, PagedEngine):
        reason = f"it runs through transformers' generate, because {engine.describe()['reason']}"
    elif (tower := engine.runner.model.vision) is None:
        reason = f"Marula has no image input for the model type {model.config.model_type}"
    elif not has_processor(spec.folder):
        reason = "its folder holds no image processor; add one with processor.save_pretrained(folder)"
    else:
        try:
            with _explained(spec.folder):
                processor = load_processor(
                    spec.folder, tower.model_type, trust_remote_code=spec.settings.trust_remote_code
                )
            return ImagePrompts(processor, tower, spec.settings.media_reader(), ImageStore())
        except ModelError as error:
            reason = str(error)
    log.warning("The model takes text and no images: %s", reason)
    return reason


def adapter_image_prompts(folder: Path, base: ImagePrompts | str, spec: ModelSpec) -> ImagePrompts | str:
    """An adapter that was saved with an image processor was trained on that one's sizes."""
    if isinstance(base, str) or not has_processor(folder):
        return base
    processor = copy.copy(base.processor)
    with _explained(folder):
        processor.image_processor = load_image_processor(
            folder, trust_remote_code=spec.settings.trust_remote_code
        )
    return replace(base, processor=processor)


def _explained(folder: Path) -> AbstractContextManager[None]:
    return explained(f"the processor in {folder}", folder.glob("*processor_config.json"))
