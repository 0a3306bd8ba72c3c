"""AWQ and GPTQ checkpoints as plain transformers models, to compare answers with."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoConfig

from .base import choose_mode, stored_config
from .int4 import Int4Weights
from .int4_checkpoint import Int4Mode


def load_dequantized(auto_class: Any, folder: Path, dtype: torch.dtype, **options: Any) -> Any:
    """Load a model with its AWQ or GPTQ layers as `nn.Linear`. Other checkpoints load as they are."""
    options = {"trust_remote_code": False} | options
    config, rest = AutoConfig.from_pretrained(folder, return_unused_kwargs=True, **options)
    rest["trust_remote_code"] = options["trust_remote_code"]
    load = partial(auto_class.from_pretrained, folder, config=config, dtype=dtype, use_kernels=False, **rest)
    mode = choose_mode(None, stored_config(config), dtype)
    if not isinstance(mode, Int4Mode) or mode.variant():
        return load()
    model = mode.load_model(load, config, _dense_linear)
    del model.config.quantization_config, model.quantization_method
    model.is_quantized = False
    return model.eval()


def _dense_linear(weights: Int4Weights, dtype: torch.dtype) -> nn.Linear:
    outputs, inputs = weights.codes.shape
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = nn.Parameter(weights.dense(dtype).contiguous())
    if weights.bias is not None:
        layer.bias = nn.Parameter(weights.bias.to(dtype))
    return layer
