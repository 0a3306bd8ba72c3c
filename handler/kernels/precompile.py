"""`python -m marula.kernels.precompile` fills Numba's cache for this CPU, so that no server has to."""

import numpy as np
import torch

from .cpu import operations, recurrent, sampling
from .cpu.matrix import PanelMatrix
from .cpu.unpadded_attention import unpadded_attention
from .experts import PackedExperts
from .formats import Weights
from .gating import Gate
from .interface import LORA_ENTRY, AttentionBatch, AttentionLayer
from .recurrent import ConvLayer, DeltaRuleLayer, StateBatch
from .sampling import ROW_OPTIONS


def precompile() -> None:
    """Run each kernel once, in each of its forms."""
    x, weight = torch.ones(1, 96), torch.arange(32.0 * 96).view(32, 96).sin()
    for each in (weight, weight.half(), weight.bfloat16()):
        PanelMatrix.of_floats(each, None)(x)
    PanelMatrix.of_floats(weight.bfloat16(), None, bfloat16_inputs=True)(x)
    PanelMatrix.of_int8(weight, None)(x)
    PanelMatrix.of_int4(weight.gt(0).byte(), torch.ones(32, 1), torch.ones(32, 1), 96, None)(x)
    fp4 = Weights("fp4", weight.gt(0).byte(), torch.ones(32, 1), None, 96)
    for small_floats in (Weights.quantized(weight, None, "fp8"), fp4):
        if matrix := PanelMatrix.of(small_floats, torch.float32):
            matrix(x)
    gate_up, down = Weights("float", weight), Weights("float", weight[:16].T.contiguous())
    PackedExperts(gate_up, down, Gate(1.0, 0.0), 1, torch.float32)(x, x[:, :1].long() - 1, x[:, :1])

    operations.fused_add_rms_norm(x, None, x[0], 1e-6)
    operations.act_and_mul(x, "silu")
    operations.fused_add_layer_norm(x, operations.gelu(x.clone()), x[0], x[0], 1e-6)
    zero, one_row = torch.zeros(1, dtype=torch.int32), torch.tensor([[0, 0, 1]], dtype=torch.int32)
    operations.add_lora(x, x, torch.zeros(1, 1, LORA_ENTRY, dtype=torch.int64), one_row, 1)
    for dtype in (torch.float32, torch.bfloat16):
        layer = AttentionLayer(1, 1, 32, 32, 1.0, dtype, x.device)
        operations.allocate(layer, 1)
        layer.block_table = zero
        operations.attention(x, layer, AttentionBatch(zero, zero + 1, zero, one_row[:, 1:], 1), None)
    unpadded_attention(x[None], x[None], x[None], [1], 1.0, False)
    sampling.pick_tokens(x, np.zeros(1, ROW_OPTIONS))
    _precompile_recurrent()


def _precompile_recurrent() -> None:
    one = torch.ones(1, 1)
    batch = StateBatch(torch.tensor([[0, 1, -1]], dtype=torch.int32), torch.zeros(1, dtype=torch.int32))
    convolution = ConvLayer(torch.ones(1, 2), None, True, one.dtype, one.device)
    delta_rule = DeltaRuleLayer(1, 1, 1, 1, one[0], one[0], one[0], 1e-6, one.device)
    convolution.allocate(1)
    delta_rule.allocate(1)
    recurrent.causal_conv1d(one, convolution, batch)
    recurrent.gated_delta_rule(torch.ones(1, 3), one, one, one, delta_rule, batch)


if __name__ == "__main__":
    precompile()
