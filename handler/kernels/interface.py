"""What the engine asks of a device. `cpu.operations`, `cuda.operations` and `portable` each provide it."""

from dataclasses import dataclass, field
from math import pi, sqrt
from typing import Literal, Protocol

import torch
from torch import Tensor

# The tokens in one block of the KV cache.
BLOCK = 32
# The most rows in one entry of a list of adapter runs.
ADAPTER_RUN = 16

Activation = Literal["silu", "gelu_tanh"]
# Each is x * sigmoid(x * (linear + cubic * x * x)), with these two terms.
ACTIVATION_TERMS = {"silu": (1.0, 0.0), "gelu_tanh": (sqrt(8 / pi), sqrt(8 / pi) * 0.044715)}


@dataclass
class PackedBatch:
    """The tokens of one step, with the sequences end to end. Every tensor is int32."""

    tokens: Tensor
    positions: Tensor
    # Where each token's key and value go: block * BLOCK + offset. Padding has -1.
    slots: Tensor
    # [sequence, index]: the blocks of each sequence, in order.
    block_table: Tensor
    # [tile, (where its sequence starts in the flattened table, first row, rows)]: the pieces that attention
    # works on. The first `single_tiles` have at most one row each. Padding has no rows.
    tiles: Tensor
    single_tiles: int
    # The rows whose logits are wanted, or None for all.
    logit_rows: Tensor | None
    # [run, (adapter slot, first row, rows)], over all rows and over the logit rows. None without adapters.
    adapter_runs: Tensor | None
    logit_adapter_runs: Tensor | None


@dataclass
class AttentionLayer:
    """One layer's shape and its KV cache, whose layout is the back end's own."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    # 0 stands for no sliding window, and for no soft cap.
    window: int
    softcap: float
    dtype: torch.dtype
    device: torch.device
    keys: Tensor = field(init=False, repr=False)
    values: Tensor = field(init=False, repr=False)


@dataclass
class Rope:
    """Rotary positions, and the RMS norms that some models apply to each head before them. All float32."""

    # [row, (cos, sin), rotated pairs]
    angles: Tensor
    query_norm: Tensor | None
    key_norm: Tensor | None
    eps: float


class AttentionBackend(Protocol):
    # A sequence with at most SHORT_RUN rows in a step gets a tile for each. Others get TILE_TOKENS a tile.
    SHORT_RUN: int
    TILE_TOKENS: int

    def block_bytes(self, layer: AttentionLayer) -> int: ...

    def allocate(self, layer: AttentionLayer, blocks: int) -> None: ...

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: PackedBatch, rotation: Rope | None
    ) -> Tensor:
        """Rotate, store keys and values, and attend. `qkv` is [rows, all heads * head_dim], and is spoilt."""


class KernelBackend(AttentionBackend, Protocol):
    def activation_type(self, model_type: torch.dtype) -> torch.dtype:
        """The type of the rows that these operations take and give."""

    def fused_add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of that. `weight` is float32."""

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor: ...

    def repack_lora(self, a: Tensor, b: Tensor) -> None:
        """Arrange the memory of an adapter's [r, in] and [out, r] for `add_lora`. Their values stay."""

    def add_lora(self, x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
        """Add each run's adapter to `out`. `table` is [slot, part, (a, b, rank, first output, outputs)]."""
