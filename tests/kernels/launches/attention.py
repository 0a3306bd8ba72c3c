import torch

from marula.kernels.cuda import operations
from marula.kernels.cuda.paged_attention import sample_decodes, sample_prefills
from marula.kernels.interface import AttentionBatch, AttentionLayer, Rope


def launch(dtype, device):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=device)

    def attend(layer, rope, rows=1):
        """One row decodes with split-KV, and many decode without."""
        operations.allocate(layer, 1)
        layer.block_table = indices = empty(rows, dtype=torch.int32)
        batch = AttentionBatch(indices, indices, indices, empty(rows, 2, dtype=torch.int32), rows)
        kv = layer.kv_heads * (layer.head_dim + layer.value_dim)
        qkv = empty(rows, layer.heads * layer.head_dim + layer.writes_cache * kv)
        operations.attention(qkv, layer, batch, rope)
        if not layer.writes_cache:
            operations.store_kv(empty(rows, kv), layer, batch)
        for prefill in sample_prefills(layer, 256).values():
            prefill()

    floats = empty(64, 32, dtype=torch.float32)
    rope = Rope(empty(1, 2, 32, dtype=torch.float32), False, floats, floats, 1e-6)
    # Tilings depend only on a type's size, so the two 16-bit types share the shapes between them.
    if dtype != torch.float16:
        for rows in (1, 256):
            attend(AttentionLayer(32, 8, 128, 128, 1, dtype, device), rope, rows)
        sample_decodes(AttentionLayer(32, 8, 128, 128, 1, dtype, device), 512)[True]()
        attend(AttentionLayer(16, 8, 256, 256, 1, dtype, device, softcap=50), rope)
        attend(AttentionLayer(32, 4, 512, 512, 1, dtype, device), rope)
    if dtype == torch.bfloat16:
        return
    extras = {"sinks": floats, "relative_bias": floats, "writes_cache": False}
    attend(AttentionLayer(8, 8, 64, 64, 1, dtype, device, **extras), None)
    attend(AttentionLayer(71, 1, 192, 128, 1, dtype, device), Rope(rope.cos_sin, interleaved=True))
