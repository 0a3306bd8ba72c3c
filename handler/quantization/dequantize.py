"""Quantized checkpoints as plain transformers models, to compare answers with."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from .base import add_side_file, choose_mode, stored_config
from .checkpoint import CheckpointMode


def load_dequantized(
    auto_class: Any, folder: Path, dtype: torch.dtype, quantization: str | None = None, **options: Any
) -> Any:
    """Load a model with plain layers that hold the quantized values, for `fp8` and the formats that Marula
    reads itself. Any other loads as it is."""
    options = {"trust_remote_code": False} | options
    config, rest = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
    rest["trust_remote_code"] = options["trust_remote_code"]
    load = partial(auto_class.from_pretrained, folder, config=config, dtype=dtype, use_kernels=False, **rest)
    add_side_file(config, folder)
    mode = choose_mode(quantization, stored_config(config), dtype)
    return mode.load_reference(load, config, folder).eval() if isinstance(mode, CheckpointMode) else load()
