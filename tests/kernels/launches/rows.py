import torch

from marula.kernels.cuda import operations
from marula.kernels.interface import LORA_ENTRY


def launch(dtype, device):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    x, runs = empty(16, 8192), empty(1, 3, dtype=torch.int32)
    operations.fused_add_rms_norm(x, x, empty(8192, dtype=torch.float32), 1e-6)
    operations.act_and_mul(x, "silu")
    for rank in (32, 512):
        operations.add_lora(x, x, empty(1, 3, LORA_ENTRY, dtype=torch.int64), runs, rank)
