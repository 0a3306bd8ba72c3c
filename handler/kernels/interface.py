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
# A LoRA table's entry: addresses of a and b, rank, first output, outputs, addresses of scale and shift.
LORA_ENTRY = 7

Activation = Literal["silu", "gelu_tanh"]
# Each is x * sigmoid(x * (linear + cubic * x * x)), with these two terms.
ACTIVATION_TERMS: dict[Activation, tuple[float, float]] = {
    "silu": (1.0, 0.0),
    "gelu_tanh": (sqrt(8 / pi), sqrt(8 / pi) * 0.044715),
}


@dataclass
class AttentionBatch:
    """The rows of one step, with the sequences end to end. Every tensor is int32."""

    # [row]: its token's place in its sequence.
    positions: Tensor
    # [row]: it attends to the keys before this place. That is its position + 1 where attention is causal,
    # an image's end within that image, and the source's length in cross-attention. It never falls in a tile.
    kv_lengths: Tensor
    # [row]: where its sequence's blocks start in a layer's block table. Padding has -1, and stores nothing.
    table_offsets: Tensor
    # [tile, (first row, rows)]: consecutive rows of one sequence. Padding has no rows.
    tiles: Tensor
    # The first tiles have at most one row each, as in decode.
    single_tiles: int


@dataclass(eq=False)
class AttentionLayer:
    """One layer's shape and its KV cache, whose layout is the back end's own."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    scale: float
    dtype: torch.dtype
    device: torch.device
    # A row at position p sees no key before p + 1 - window, nor before p // chunk * chunk. 0 stands for none.
    # Blocks that lie wholly before that are freed, so their table entries are stale and are not to be read.
    window: int = 0
    chunk: int = 0
    softcap: float = 0
    # [head], float32: a score that joins the softmax's denominator and has no value.
    sinks: Tensor | None = None
    # [head, distance], float32: added to the score of the key so far back. The last column holds beyond.
    relative_bias: Tensor | None = None
    # False where the keys and values are another layer's or an encoder's. Rows then hold only queries.
    writes_cache: bool = True
    # Both have the block as their first axis.
    keys: Tensor = field(init=False, repr=False)
    values: Tensor = field(init=False, repr=False)
    # Flat int32: position p of a row lies in block `block_table[table_offsets[row] + p // BLOCK]`.
    block_table: Tensor = field(init=False, repr=False)


@dataclass
class Rope:
    """What is done to each query and key head before attention: an RMS norm, then RoPE. All float32."""

    # [row, (cos, sin), pair]. A head's dimensions beyond 2 * pairs stay as they are. None rotates nothing.
    cos_sin: Tensor | None
    # Whether a pair is (2i, 2i + 1), rather than (i, i + pairs).
    interleaved: bool = False
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    eps: float = 0


class KernelBackend(Protocol):
    """Rows are contiguous, and of `activation_type`."""

    # A sequence with at most SHORT_RUN rows in a step gets a tile for each. Others get TILE_TOKENS a tile.
    SHORT_RUN: int
    TILE_TOKENS: int

    def activation_type(self, model_type: torch.dtype) -> torch.dtype: ...

    def block_bytes(self, layer: AttentionLayer) -> int: ...

    def allocate(self, layer: AttentionLayer, blocks: int) -> None: ...

    def attention(
        self, qkv: Tensor, layer: AttentionLayer, batch: AttentionBatch, rope: Rope | None
    ) -> Tensor:
        """Apply `rope`, store keys and values, and attend, to [rows, heads * value_dim].

        A row of `qkv` is all query heads, then all key heads, then all value heads. It is overwritten.
        Padding rows come out as zeros.
        """

    def store_kv(self, kv: Tensor, layer: AttentionLayer, batch: AttentionBatch) -> None:
        """Only store rows of key heads and then value heads, as for an encoder's output."""

    def fused_add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, update_scale: float = 1
    ) -> Tensor:
        """Add `update * update_scale` to `residual` in place, and return its RMS norm. Float32 `weight`."""

    def act_and_mul(self, gate_and_up: Tensor, activation: Activation) -> Tensor: ...

    def repack_lora(self, a: Tensor, b: Tensor) -> None:
        """Arrange the memory of an adapter's [r, in] and [out, r] for `add_lora`. Their values stay."""

    def lora_address(self, tensor: Tensor) -> int:
        """What stands for `tensor` in the table of `add_lora`, for as long as that very object lives."""

    def add_lora(self, x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
        """For each run's adapter, `out = scale * (out + x @ a.T @ b.T) + shift`.

        `table` is int64 [adapter slot, part, LORA_ENTRY]. `runs` is [run, (adapter slot, first row, rows)].
        Scale and shift (DoRA, biases) are float32 [outputs], or address 0. A part that is all 0 is skipped.
        """
