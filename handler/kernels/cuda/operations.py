"""The CUDA back end: it launches the Triton kernels. Rows are contiguous, and of the model's type."""

import torch
from torch import Tensor

from ...devices import made_current
from ..interface import ACTIVATION_TERMS, Activation
from ..portable import activation_type as activation_type
from ..portable import block_bytes as block_bytes
from . import lora, rows
from .attention_tiling import MIN_SIDE, padded
from .attention_tiling import TILE_TOKENS as TILE_TOKENS
from .launching import pdl_options
from .paged_attention import allocate as allocate
from .paged_attention import attention as attention
from .paged_attention import store_kv as store_kv

SHORT_RUN = 8


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, update_scale: float = 1
) -> Tensor:
    out, (count, width) = torch.empty_like(residual), residual.shape
    with made_current(out.device):
        rows.fused_add_rms_norm[(count,)](
            *(residual, update, weight, out, float(eps), float(update_scale), width, padded(width)),
            num_warps=min(16, max(1, padded(width) // 256)),
            **pdl_options(out.device),
        )
    return out


def act_and_mul(gate_and_up: Tensor, activation: Activation) -> Tensor:
    count, width, piece = gate_and_up.shape[0], gate_and_up.shape[1] // 2, 1024
    out = gate_and_up.new_empty(count, width)
    with made_current(out.device):
        rows.act_and_mul[count, -(-width // piece)](
            gate_and_up, out, *ACTIVATION_TERMS[activation], width, piece, **pdl_options(out.device)
        )
    return out


def repack_lora(a: Tensor, b: Tensor) -> None:
    a.data, b.data = a.clone(memory_format=torch.contiguous_format), b.T.contiguous().T


def lora_address(tensor: Tensor) -> int:
    return tensor.data_ptr()


def add_lora(x: Tensor, out: Tensor, table: Tensor, runs: Tensor, max_rank: int) -> None:
    parts, rank, splits = table.shape[1], padded(max_rank), 8
    piece = max(MIN_SIDE, min(256, 8192 // rank))
    middle = x.new_empty(len(x), parts, splits, rank, dtype=torch.float32)
    shape, options = (parts, rank, splits, piece), pdl_options(x.device)
    with made_current(x.device):
        lora.shrink[len(runs), parts, splits](
            x, middle, table, runs, x.shape[1], *shape, num_stages=2, **options
        )
        lora.expand[len(runs), parts, -(-out.shape[1] // piece)](
            middle, out, table, runs, out.shape[1], *shape, **options
        )
