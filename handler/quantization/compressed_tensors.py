"""`compressed-tensors`: what llm-compressor writes, with FP8, int8 or int4 weights."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.formats import FP8, Format, Weights, split_nibbles
from ..messages import Json
from .checkpoint import CheckpointMode
from .holders import Unreadable, like_stored, required
from .int4 import Int4Weights, act_order
from .scales import scales_by_row

_LAYOUTS = ("float-quantized", "int-quantized", "naive-quantized", "pack-quantized")
_CODES: dict[torch.dtype, Format] = {FP8: "fp8", torch.int8: "int8"}
# Inputs keep their precision, or are scaled row by row as they come, which is finer than these.
_CALIBRATED = ("input_scale", "input_zero_point")


class CompressedTensors(CheckpointMode):
    @property
    def _schemes(self) -> list[Json]:
        groups = (self.stored.get("config_groups") or {}).values()
        return [group for group in groups if isinstance(group, dict) and group.get("weights")]

    @property
    def bits(self) -> float:
        return min((float(scheme["weights"].get("num_bits", 8)) for scheme in self._schemes), default=2)

    def variant(self) -> str | None:
        if self.stored.get("transform_config"):
            return "transforms"
        if (self.stored.get("sparsity_config") or {}).get("format", "dense") != "dense":
            return "sparse weights"
        # `quantization_status` does not tell: earlier releases wrote "frozen" beside compressed weights.
        if not self._schemes:
            return "no compressed weights"
        for scheme in self._schemes:
            layout, weights = scheme.get("format") or self.stored.get("format"), scheme["weights"]
            kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
            if layout not in _LAYOUTS:
                return f"the {layout} layout"
            if kind not in ("float8", "int8") and (kind, layout) != ("int4", "pack-quantized"):
                return f"{kind} weights"
            if kind != "int4" and not weights.get("symmetric", True):
                return f"{kind} weights with zero points"
            if (scheme.get("input_activations") or {}).get("num_bits", 8) < 8:
                return "inputs of fewer than 8 bits"
        return None

    def holds(self, stored: dict[str, Tensor], inputs: int, outputs: int) -> dict[str, Tensor]:
        tensors = required(stored, "weight_scale") | like_stored(stored, "weight_zero_point", *_CALIBRATED)
        if "weight" in stored:
            if stored["weight"].dtype not in _CODES:
                raise Unreadable(f"weights of type {stored['weight'].dtype}")
            return tensors | {"weight": stored["weight"].new_empty(outputs, inputs)}
        if all(not scheme["weights"].get("symmetric", True) for scheme in self._schemes):
            tensors |= required(stored, "weight_zero_point")
        if all(scheme["weights"].get("actorder") in ("group", "dynamic", True) for scheme in self._schemes):
            tensors |= {"weight_g_idx": torch.empty(inputs, dtype=torch.int32)}
        widths = [-(-inputs * scheme["weights"].get("num_bits", 8) // 32) for scheme in self._schemes]
        found = required(stored, "weight_packed")["weight_packed"].shape[-1]
        words = torch.empty(outputs, found if found in widths else widths[0], dtype=torch.int32)
        return like_stored(stored, "weight_shape", "weight_g_idx") | tensors | {"weight_packed": words}

    def unpack(self, layer: Any) -> Weights | Int4Weights:
        inputs, outputs = layer.in_features, layer.out_features
        declared = [scheme["weights"] for scheme in self._schemes]
        blocks = [tuple(each["block_structure"]) for each in declared if each.get("block_structure")]
        blocks += [(1, each["group_size"]) for each in declared if (each.get("group_size") or 0) > 0]
        scales, group_size = scales_by_row(layer.weight_scale, outputs, inputs, blocks)
        zeros, groups = getattr(layer, "weight_zero_point", None), getattr(layer, "weight_g_idx", None)
        # Packed codes are stored with half their range added.
        if not hasattr(layer, "weight_packed"):
            codes = layer.weight
        elif 4 * layer.weight_packed.shape[1] >= inputs:
            codes = (layer.weight_packed.view(torch.uint8)[:, :inputs] ^ 128).view(torch.int8)
        else:
            return self._unpack_int4(layer, scales, group_size or inputs, zeros, groups)
        if groups is not None or (zeros is not None and zeros.float().any()):
            raise ValueError("8-bit weights with act-order or zero points are not supported")
        fp8_inputs = all(
            (each.get("input_activations") or {}).get("type") == "float" for each in self._schemes
        )
        return Weights(_CODES[codes.dtype], codes, scales, None, group_size, layer.bias, fp8_inputs)

    def _unpack_int4(
        self, layer: Any, scales: Tensor, group_size: int, zeros: Tensor | None, groups: Tensor | None
    ) -> Int4Weights:
        if zeros is None:
            zeros = torch.full_like(scales, 8, dtype=torch.uint8)
        elif zeros.dtype == torch.int32:
            zeros = split_nibbles(zeros.T).T[: len(scales)]
        else:
            zeros = (zeros + 8).to(torch.uint8)
        if zeros.shape != scales.shape:
            raise ValueError(f"it has {[*zeros.shape]} zero points for {[*scales.shape]} scales")
        codes, order = split_nibbles(layer.weight_packed)[:, : layer.in_features], None
        if groups is not None:
            order, group_size = act_order(groups, scales.shape[1])
        return Int4Weights(
            codes if order is None else codes[:, order], scales, zeros, group_size, order, layer.bias
        )
