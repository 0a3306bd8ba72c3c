import torch

from marula.kernels.cuda import experts, gemm, launching
from marula.kernels.device_matrix import DeviceMatrix
from marula.kernels.formats import FP8, Weights
from marula.kernels.gating import Gate

# Each format with the group that takes the most shared memory, and the types in which it is tried.
FORMATS = {
    torch.bfloat16: [("int8", 0), ("fp8", 128), ("int4", 32)],
    torch.float16: [],
    torch.float32: [("int8", 0), ("int4", 32)],
}


def matrix(format, group, dtype, device, count=1):
    code_type = {"float": dtype, "int8": torch.int8, "fp8": FP8}.get(format, torch.uint8)
    codes = torch.empty(1024 * count, 1024, dtype=code_type, device=device)
    scales = None if format == "float" else torch.empty(len(codes), 1024 // (group or 1024), device=device)
    zeros = scales.byte() if format == "int4" else None
    weights = Weights(format, codes, scales, zeros, group, torch.empty(len(codes), device=device))
    return DeviceMatrix.of(weights, dtype, count)


def largest(tilings):
    return max(tilings, key=lambda each: each.stages * each.depth * (each.rows + each.piece))


def launch(dtype, device):
    x = torch.empty(512, 1024, dtype=dtype, device=device)
    for format, group in FORMATS[dtype]:
        weights = matrix(format, group, dtype, device)
        for rows in (1, 512):
            gemm.gemm(x, None, weights, largest(tiling for tiling, _ in gemm.tilings(rows, weights)), 2)
    if dtype == torch.float16:
        return
    for format, group in [("float", 0), ("fp4", 32)] if dtype == torch.bfloat16 else [("float", 0)]:
        weights = matrix(format, group, dtype, device, count=8)
        for tokens in (1, 512):
            chosen, tiling = x[:tokens, :2].long(), largest(experts.tilings(2 * tokens, weights))
            experts.run_experts(x[:tokens], chosen, x[:tokens, :2], weights, weights, Gate(1.0, 0.0), tiling)
    if dtype == torch.bfloat16:
        gemm.gemv(x[:1], x, None)
        gemm.dequantize(matrix("int4", 128, dtype, device), dtype)
        if launching.device_limits(device).capability >= (8, 9):
            weights = matrix("fp8", 0, dtype, device)
            gemm.gemm(*gemm.rows_to_fp8(x), weights, gemm.tilings(512, weights)[-1][0], 1)
