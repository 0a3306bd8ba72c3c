import torch
from torch.nn import functional


def assert_near(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 1e-2
    assert (actual.double() - expected).norm() < tolerance * expected.norm()


def check_norm(backend, dtype, device):
    residual, update = torch.randn(2, 5, 100, device=device).to(dtype)
    weight, total = torch.randn(100, device=device), residual.double() + update
    assert_near(
        backend.fused_add_rms_norm(residual, update, weight, 0.1),
        torch.rms_norm(total, [100], weight.double(), 0.1),
    )
    assert_near(residual, total)
    assert_near(
        backend.fused_add_rms_norm(residual, None, weight, 0.0),
        torch.rms_norm(total, [100], weight.double(), 0),
    )


def check_act_and_mul(backend, dtype, device):
    both = (
        torch.randn(3, 2 * 1100, device=device) * torch.logspace(-1, 2, 3, device=device)[:, None] / 2
    ).to(dtype)
    gates, ups = both.double().chunk(2, 1)
    for row in range(3):
        assert_near(backend.act_and_mul(both, "silu")[row], (functional.silu(gates) * ups)[row])
        assert_near(
            backend.act_and_mul(both, "gelu_tanh")[row],
            (functional.gelu(gates, approximate="tanh") * ups)[row],
        )


def check_low_rank(backend, dtype, device):
    """Three adapters of other ranks on two parts, one of which some lack, and rows with no adapter."""
    torch.manual_seed(0)
    inputs, parts = 72, [(0, 300), (300, 21)]
    ranks, runs = [(3, 16), (40, 0), (0, 1)], [(1, 0, 16), (1, 16, 2), (0, 20, 1), (2, 21, 7), (0, 0, 0)]
    x, out = (torch.randn(30, width, device=device).to(dtype) for width in (inputs, 321))
    expected, table, kept = out.double(), torch.zeros(3, 2, 5, dtype=torch.int64), []
    for slot, pair in enumerate(ranks):
        for part, (rank, (first, width)) in enumerate(zip(pair, parts, strict=True)):
            if not rank:
                continue
            a, b = (
                torch.randn(shape, device=device).to(dtype) / 4 for shape in ((rank, inputs), (width, rank))
            )
            backend.repack_lora(a, b)
            kept.append((a, b))
            table[slot, part] = torch.tensor([a.data_ptr(), b.data_ptr(), rank, first, width])
            for row, count in [(row, count) for owner, row, count in runs if owner == slot]:
                rows = slice(row, row + count)
                expected[rows, first : first + width] += x[rows].double() @ a.double().T @ b.double().T
    backend.add_lora(x, out, table.to(device), torch.tensor(runs, dtype=torch.int32, device=device), 40)
    assert_near(out, expected)
