"""RoPE: reading the cos and sin that the model computes, and computing those that depend on a length."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from ..check import Unsupported
from .context import ForwardContext
from .trace import ModuleCall, same


def is_rotary_embedding(call: ModuleCall) -> bool:
    return hasattr(call.module, "rope_type") and not call.children


def query_scales(positions: Tensor, beta: float, period: int) -> Tensor:
    """[row, 1]: Llama 4's attention temperature, which Ministral 3 has too."""
    return ((positions / period).floor().log1p() * beta + 1)[:, None]


@dataclass(frozen=True)
class CosSin:
    """Where a layer's cos and sin are, among what the rotary embeddings return in a step."""

    output: int
    # Models list each pair's angle once, twice in a row, or twice as two halves.
    repeats: str
    device: torch.device

    @classmethod
    def candidates(cls, outputs: int, device: torch.device) -> list[Self]:
        return [cls(index, each, device) for index in range(outputs) for each in ("halves", "twice", "once")]

    def read(self, outputs: list[Any]) -> Tensor:
        """[row, (cos, sin), pair], float32."""
        output = outputs[self.output]
        cos, sin = (output.real, output.imag) if isinstance(output, Tensor) else output
        width = cos.shape[-1]
        pairs = {"halves": slice(width // 2), "twice": slice(0, width, 2), "once": slice(width)}[self.repeats]
        both = torch.stack((cos[..., pairs], sin[..., pairs]), -2)
        return both.flatten(0, -3).to(self.device, torch.float32)

    def __call__(self, context: ForwardContext) -> Tensor:
        if (known := context.by_position.get(self)) is None:
            known = context.by_position[self] = self.read(context.rope_outputs)
        return known


@dataclass(frozen=True)
class LengthScaling:
    """A RoPE whose frequencies depend on the sequence's length, once that passes `threshold`."""

    threshold: int
    # LongRoPE then rotates the earlier tokens otherwise too. Dynamic NTK leaves those that are cached alone.
    recomputes: bool

    @classmethod
    def of(cls, config: Any) -> Self | None:
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            return cls(rope["original_max_position_embeddings"], True)
        return cls(config.max_position_embeddings, False) if rope.get("rope_type") == "dynamic" else None


class LengthScaledRope:
    """transformers scales a whole batch by its longest position. This scales each row by its own sequence."""

    def __init__(self, call: ModuleCall, context: ForwardContext, positions: Tensor) -> None:
        module: Any = call.module
        self.module, self._context = module, context
        if (scaling := LengthScaling.of(module.config)) is None or hasattr(module, "mrope_section"):
            raise Unsupported(f"its RoPE ({module.rope_type}) depends on the length in a way of its own")
        self._threshold, rope = scaling.threshold, module.config.rope_parameters
        self._short = module.original_inv_freq.float()
        self._long, self._factor = None, rope.get("factor")
        if scaling.recomputes:
            short, long = (self._short.new_tensor(rope[f"{each}_factor"]) for each in ("short", "long"))
            self._long = self._short * short / long
        pairs = len(self._short)
        self._exponents = torch.arange(pairs, device=self._short.device) / (1 - pairs)
        found = self._cos_sin(positions, positions + 1)
        if not all(same(*pair) for pair in zip(found, call.result, strict=True)):
            raise Unsupported("its RoPE depends on the length, and has a layout of its own")

    @staticmethod
    def is_needed(call: ModuleCall) -> bool:
        return any(kind in str(call.module.rope_type) for kind in ("longrope", "dynamic"))

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        step = self._context.steps[self._short.device]
        return tuple(each.to(x) for each in self._cos_sin(step.position_ids[0], step.rope_lengths))

    def _cos_sin(self, positions: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        lengths = lengths[:, None].to(self._short.device)
        if self._long is None:
            stretch = self._factor * (lengths / self._threshold).clamp(min=1) - (self._factor - 1)
            frequencies = self._short * stretch**self._exponents
        else:
            frequencies = torch.where(lengths > self._threshold, self._long, self._short)
        angles = (positions[:, None].to(frequencies) * frequencies).repeat(1, 1, 2)
        return angles.cos() * self.module.attention_scaling, angles.sin() * self.module.attention_scaling
