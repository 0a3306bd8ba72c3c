"""Loads what turns a pipeline's input into tensors, by the names that the pipeline takes them under."""

from pathlib import Path

from transformers import AutoFeatureExtractor, AutoImageProcessor

from ...descriptions import TaskDescription
from ...messages import Json
from ...models.files import explained
from ...weights.configs import PREPROCESSOR_CONFIGS
from ..adapter_files import adapter_tokenizer
from ..base import ModelSpec
from ..loading import load_tokenizer

_CLASSES = {"image_processor": AutoImageProcessor, "feature_extractor": AutoFeatureExtractor}


def load_preprocessors(
    task: TaskDescription, folder: Path, spec: ModelSpec, base: Json | None = None
) -> Json:
    """For an adapter's folder, `base` has those that stand in for any that it lacks."""
    files, loaded = [folder / name for name in PREPROCESSOR_CONFIGS], {}
    for name in task.preprocessors:
        if name == "tokenizer":
            loaded[name] = (
                adapter_tokenizer(folder, base[name], spec) if base else load_tokenizer(folder, spec)
            )
        elif base and not any(map(Path.is_file, files)):
            loaded[name] = base[name]
        else:
            with explained(f"the {name.replace('_', ' ')} in {folder}", files):
                trusted = spec.settings.trust_remote_code
                loaded[name] = _CLASSES[name].from_pretrained(folder, trust_remote_code=trusted)
    return loaded
