import torch

from marula.kernels.cuda import recurrent
from marula.kernels.recurrent import ConvLayer, DeltaRuleLayer, StateBatch


def launch(dtype, device):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    convolution = ConvLayer(empty(8192, 4), empty(8192), True, dtype, device)
    delta_rule = DeltaRuleLayer(16, 32, 128, 128, empty(32), empty(32), empty(128), 1e-6, device)
    convolution.allocate(2)
    delta_rule.allocate(2)
    for rows in (2, 512):
        batch = StateBatch(empty(2, 3, dtype=torch.int32), empty(rows, dtype=torch.int32))
        qkv, z, b, a = empty(rows, 12352).split([8192, 4096, 32, 32], 1)
        recurrent.causal_conv1d(qkv, convolution, batch)
    recurrent.gated_delta_rule(qkv, z, b, a, delta_rule, batch)
    recurrent.recur(qkv, b, a, delta_rule, batch, chunked=True)
