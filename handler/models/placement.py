"""Where a model's weights go, decided from an empty copy of it before any are read."""

import logging
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..devices import free_memory
from ..errors import ModelError
from ..quantization.base import QuantizationMode

log = logging.getLogger(__name__)

# The share of a GPU that weights may take where others can help. Activations and the KV cache need the rest.
_WEIGHT_SHARE = 0.85


def weight_bytes(skeleton: Any, mode: QuantizationMode) -> int:
    """The least that the weights take. Tied ones count once."""
    head, sizes = skeleton.get_output_embeddings(), {}
    for module in skeleton.modules():
        # Experts may be quantized too, and their weights are in no linear layer.
        narrow = (
            not isinstance(module, nn.Embedding)
            if mode.stored or mode.quantizes_experts
            else isinstance(module, nn.Linear | Conv1D)
        )
        for weight in module.parameters(recurse=False):
            quantized = narrow and weight.ndim > 1 and module is not head
            sizes[id(weight)] = weight.numel() * (mode.bits if quantized else torch.finfo(mode.dtype).bits)
    return int(sum(sizes.values()) / 8)


def place(needed: int, device: torch.device) -> dict[str, Any]:
    """The options of `from_pretrained` that put `needed` bytes on `device`, or on all GPUs if they must."""
    free, where = free_memory(device), str(device)
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    if gpus > 1 and needed > _WEIGHT_SHARE * free:
        budgets = {gpu: int(_WEIGHT_SHARE * free_memory(torch.device("cuda", gpu))) for gpu in range(gpus)}
        if needed <= sum(budgets.values()):
            log.info("The model is spread over %d GPUs, because %s alone is too small", gpus, device)
            return {"device_map": "balanced", "max_memory": budgets}
        free, where = max(free, sum(budgets.values())), f"the {gpus} GPUs"
    if needed > free:
        raise ModelError(
            f"the weights need {needed / 1e9:.1f} GB, and {where} can give {free / 1e9:.1f} GB. "
            "Use more memory, a 16-bit precision or a quantization mode."
        )
    return {"device_map": device}


def refuse_offloading(model: Any) -> None:
    """Whole layers go on one GPU, so a model may overflow GPUs whose memory adds up to enough."""
    places = getattr(model, "hf_device_map", None) or {}
    if left_out := [name for name, where in places.items() if where in ("cpu", "disk")]:
        raise ModelError(f"the GPUs have no room for {left_out[0]}. Use more memory or a quantization mode.")
