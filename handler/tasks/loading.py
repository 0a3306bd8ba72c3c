"""Loading transformers models and tokenizers strictly: what is incomplete is refused."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from ..errors import ModelError
from .base import ModelSpec


def load_config(spec: ModelSpec) -> Any:
    return AutoConfig.from_pretrained(spec.folder, trust_remote_code=spec.settings.trust_remote_code)


def load_tokenizer(folder: Path, spec: ModelSpec) -> Any:
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=spec.settings.trust_remote_code)


def load_model(auto_class: Any, spec: ModelSpec, may_lack: Collection[str] = (), **options: Any) -> Any:
    """Load the model onto its device, quantized as the settings or the checkpoint say.

    A tensor that the checkpoint lacks is refused, unless it belongs to a module named in `may_lack`.
    Those that were lacking are left in `model.lacking_tensors`.
    """
    model, report = auto_class.from_pretrained(
        spec.folder,
        dtype=spec.dtype,
        device_map=spec.device,
        trust_remote_code=spec.settings.trust_remote_code,
        output_loading_info=True,
        **options,
    )
    model.lacking_tensors = sorted(report["missing_keys"])
    refused = [name for name in model.lacking_tensors if set(name.split(".")).isdisjoint(may_lack)]
    if refused:
        raise ModelError(f"{spec.folder} lacks these tensors: {', '.join(refused[:8])}")
    return model.eval().requires_grad_(False)
