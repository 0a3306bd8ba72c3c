"""`fp8`: plain weights rounded on load, and checkpoints with a scale for each block of weights."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import FineGrainedFP8Config

from ..kernels.formats import FP8, Weights
from .base import Load
from .checkpoint import CheckpointMode
from .holders import Unreadable, like_stored, required
from .on_load import load_quantizing
from .quantizer import stored_tensors
from .scales import scales_by_row


class Fp8Checkpoint(CheckpointMode):
    """E4M3 codes in `weight`, with scales beside them."""

    bits = 8

    @property
    def blocks(self) -> list[tuple[int, int]]:
        return []

    def holds(self, stored: dict[str, Tensor], inputs: int, outputs: int) -> dict[str, Tensor]:
        if "weight" in stored and stored["weight"].dtype != FP8:
            raise Unreadable(f"weights of type {stored['weight'].dtype}")
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        scale = "weight_scale_inv" if "weight_scale" not in stored and self.blocks else "weight_scale"
        scales = like_stored(stored, "weight_scale_inv") or required(stored, scale)
        # Inputs are scaled row by row as they come, which is finer than these.
        calibrated = like_stored(stored, "input_scale", "activation_scale")
        return {"weight": torch.empty(outputs, inputs, dtype=FP8)} | scales | calibrated

    def unpack(self, layer: Any) -> Weights:
        stored = layer.weight_scale if hasattr(layer, "weight_scale") else layer.weight_scale_inv
        scales, group_size = scales_by_row(stored, layer.out_features, layer.in_features, self.blocks)
        return Weights("fp8", layer.weight, scales, None, group_size, layer.bias, fp8_inputs=True)


class Fp8(Fp8Checkpoint):
    quantizes_on_load = True
    quantizes_experts = True

    @property
    def blocks(self) -> list[tuple[int, int]]:
        block = self.stored.get("weight_block_size")
        return [(block[0], block[1])] if block else []

    def variant(self) -> str | None:
        if self.stored.get("expert_dtype", "fp8") != "fp8":
            return f"{self.stored['expert_dtype']} experts"
        return None

    def load_reference(self, load: Load, config: Any, folder: Path) -> Any:
        if self.stored and self.blocks and _has_whole_blocks(folder, *self.blocks[0]):
            return load(quantization_config=FineGrainedFP8Config(dequantize=True))
        return super().load_reference(load, config, folder)

    def load_model(self, load: Load, config: Any, dense: bool = False) -> Any:
        if self.stored:
            return super().load_model(load, config, dense)
        return load_quantizing(load, config, "fp8", dense)


def _has_whole_blocks(folder: Path, rows: int, columns: int) -> bool:
    """transformers takes a block's size from the number of scales, so it misreads a shorter last block."""
    tensors = stored_tensors([str(file) for file in Path(folder).glob("*.safetensors")])
    return all(
        f"{name}_scale_inv" in tensors and each.shape[-2] % rows == each.shape[-1] % columns == 0
        for name, each in tensors.items()
        if each.dtype == FP8
    )
