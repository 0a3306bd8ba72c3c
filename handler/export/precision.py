"""The types in which an export's weights are stored, merged and written."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch

from .. import devices
from ..errors import ModelError
from ..quantization.quantizer import stored_tensors
from ..storage import FolderSource
from ..transformers_internals import modules_kept_in_float32
from ..weights.sets import weight_sets


def stored_weights(folder: Path) -> tuple[torch.dtype, int]:
    """The type of most of the stored numbers, which config.json may misstate, and how many there are."""
    counts: Counter[torch.dtype] = Counter()
    for weights in weight_sets(FolderSource(folder)):
        if weights.is_whole_model:
            for tensor in stored_tensors([str(folder / name) for name in weights.files]).values():
                counts[tensor.dtype] += tensor.numel()
    commonest = max((torch.float32, torch.bfloat16, torch.float16), key=lambda dtype: counts[dtype])
    return commonest, counts.total()


def working_dtype(stored: torch.dtype, wanted: torch.dtype, device: torch.device) -> torch.dtype:
    """float32, unless 16 bits lose nothing and run well."""
    runs_well = devices.runs_bfloat16_natively(device) if stored == torch.bfloat16 else device.type != "cpu"
    return stored if runs_well and wanted != torch.float32 else torch.float32


def cast_model(model: Any, dtype: torch.dtype) -> None:
    """Cast as `from_pretrained` would: buffers, and the modules that need float32, are left alone."""
    kept = modules_kept_in_float32(model, dtype)
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and not any(f".{each}." in f".{name}." for each in kept):
            parameter.data = parameter.data.to(dtype)
            if dtype == torch.float16 and parameter.isinf().any():
                raise ModelError(f"{name} has values too large for float16; use --precision bfloat16")
