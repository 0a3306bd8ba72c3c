"""`mxfp4`: gpt-oss's experts, as 4-bit floats with a power of two for each 32."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import Mxfp4Config

from ..kernels.formats import Weights, split_nibbles
from .base import Load
from .checkpoint import CheckpointMode

_GROUP = 32


class Mxfp4(CheckpointMode):
    bits = 4.25

    def variant(self) -> str | None:
        return None

    def load_reference(self, load: Load, config: Any, folder: Path) -> Any:
        return load(quantization_config=Mxfp4Config(dequantize=True))

    def holds(self, stored: dict[str, Tensor], inputs: int, outputs: int) -> dict[str, Tensor]:
        scales = torch.empty(outputs, inputs // _GROUP, dtype=torch.uint8)
        return {"blocks": scales.new_empty(*scales.shape, _GROUP // 2), "scales": scales}

    def unpack(self, layer: Any) -> Weights:
        # A scale is an exponent with a bias of 127, which is how bfloat16 writes one too.
        scales = (layer.scales.to(torch.int16) << 7).view(torch.bfloat16)
        return Weights("fp4", split_nibbles(layer.blocks).flatten(1), scales, None, _GROUP, layer.bias)
