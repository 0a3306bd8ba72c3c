"""What the engine asks of a device for layers that keep a state of fixed size, in place of keys and values.

`cpu.recurrent`, `cuda.recurrent` and `portable_recurrent` each provide it.
"""

import math
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .memory import reserve

# What transformers adds to a query's or key's squared length before it divides by the root.
L2_NORM_EPS = 1e-6
# On a CPU, a state has room for whole vectors of up to this many values.
_WIDEST_PANEL = 32


@dataclass
class StateBatch:
    """The sequences of one step, end to end. Both tensors are contiguous int32.

    A slot is written at most once in a step, and then no other sequence reads it.
    """

    # [sequence, (first row, rows, slot to read the state from, or -1 for zeros)]. Padding has no rows.
    runs: Tensor
    # [row]: the slot that gets the state after this row, or -1. A sequence's last row always has one.
    save_slots: Tensor


class _StatefulLayer:
    device: torch.device
    # [slot, ...], in the back end's own layout.
    state: Tensor

    def _slot(self) -> tuple[tuple[int, ...], torch.dtype]:
        raise NotImplementedError

    def _own(self, parameter: Tensor) -> Tensor:
        return parameter.detach().to(self.device, torch.float32, copy=True).contiguous()

    @property
    def state_bytes(self) -> int:
        """The size of one slot."""
        shape, dtype = self._slot()
        return math.prod(shape) * dtype.itemsize

    def allocate(self, slots: int) -> None:
        shape, dtype = self._slot()
        if self.device.type == "cpu" and slots * self.state_bytes:
            self.state = reserve((slots, *shape), dtype)
        else:
            self.state = torch.empty(slots, *shape, dtype=dtype, device=self.device)


@dataclass
class ConvLayer(_StatefulLayer):
    """A depthwise causal convolution. Its state is the last `width - 1` rows of input."""

    # [channels, width]. The last column multiplies the newest row.
    weight: Tensor
    bias: Tensor | None
    silu: bool
    # The model's type.
    dtype: torch.dtype
    device: torch.device
    # [width, channels], so that kernels read along the channels.
    taps: Tensor = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.taps = self._own(self.weight.T)
        self.weight = self.taps.T
        self.bias = None if self.bias is None else self._own(self.bias)

    def _slot(self) -> tuple[tuple[int, ...], torch.dtype]:
        width, channels = self.taps.shape
        return (width - 1, channels), torch.float32 if self.device.type == "cpu" else self.dtype


@dataclass
class DeltaRuleLayer(_StatefulLayer):
    """Gated DeltaNet's linear attention. Its state is a float32 matrix for each value head."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    # [value_heads] each
    a_log: Tensor
    dt_bias: Tensor
    # [value_dim], and the epsilon of that RMS norm.
    norm_weight: Tensor
    eps: float
    device: torch.device

    def __post_init__(self) -> None:
        self.a_log, self.dt_bias = self._own(self.a_log), self._own(self.dt_bias)
        self.norm_weight = self._own(self.norm_weight)

    def _slot(self) -> tuple[tuple[int, ...], torch.dtype]:
        padding = -self.value_dim % _WIDEST_PANEL if self.device.type == "cpu" else 0
        return (self.value_heads, self.value_dim + padding, self.key_dim), torch.float32


class RecurrentBackend(Protocol):
    """Inputs may be column slices of wider rows, and are not changed. Rows of padding give any value."""

    def causal_conv1d(self, x: Tensor, layer: ConvLayer, batch: StateBatch) -> Tensor:
        """[rows, channels] to the same."""

    def gated_delta_rule(
        self, qkv: Tensor, z: Tensor, b: Tensor, a: Tensor, layer: DeltaRuleLayer, batch: StateBatch
    ) -> Tensor:
        """All that lies between the convolution and the output projection: [rows, value_heads * value_dim].

        `qkv` has all queries, then all keys, then all values. A key head serves consecutive value heads.
        `z` gates the norm. `b` and `a` are [rows, value_heads]: they set the learning rate and the decay.
        """
