"""Random weights in each format, with what they stand for worked out column by column."""

import torch

from marula.kernels.formats import FP8, Weights

QUANTIZED = ["int8", "fp8", "int4", "fp4"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_weights(format, outputs, inputs, group=0, bias=False, device="cpu"):
    torch.manual_seed(outputs + inputs)
    shape, groups = (outputs, inputs), torch.arange(inputs) // (group or inputs)
    scales, zeros = (0.5 + torch.rand(outputs, int(groups[-1]) + 1)) / inputs**0.5, None
    codes = torch.randint(16, shape, dtype=torch.uint8)
    if format == "float":
        codes = values = (torch.randn(shape) / inputs**0.5).bfloat16().float()
    elif format == "int8":
        codes = values = torch.randint(-128, 128, shape, dtype=torch.int8)
    elif format == "fp8":
        # Every code but the two that are NaN.
        codes = values = (torch.randint(127, shape) + 128 * torch.randint(2, shape)).byte().view(FP8)
    elif format == "int4":
        zeros = torch.randint(16, scales.shape, dtype=torch.uint8)
        values = codes.double() - zeros[:, groups]
    else:
        values = E2M1[codes.long()]
    scales = None if format == "float" else (scales / (64 if "8" in format else 4)).half().float()
    dense = values.double() * (1 if scales is None else scales[:, groups])
    weights = Weights(
        format, codes, scales, zeros, group, torch.randn(outputs).half().float() if bias else None
    )
    return weights.with_rows(lambda each: each.to(device)), dense.to(device)
