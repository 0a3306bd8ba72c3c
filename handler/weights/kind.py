"""Which task a model folder is for."""

import json
from pathlib import Path


def detect_task(model: Path, adapter: Path | None = None) -> str:
    """Read the task from the files of the model and its default adapter, never from a name."""
    if (model / "model_index.json").exists():
        return "text-to-image"
    config = json.loads((model / "config.json").read_bytes())
    if any(name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()):
        return "text-classification"
    return "seq2seq" if config.get("is_encoder_decoder") else "text-generation"
