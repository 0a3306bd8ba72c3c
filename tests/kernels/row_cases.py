import torch
from torch.nn import functional

from marula.kernels.interface import LORA_ENTRY


def assert_near(actual, expected):
    tolerance = 1e-5 if actual.dtype.itemsize >= 4 else 1e-2
    assert (actual.double() - expected).norm() < tolerance * expected.norm()


def check_norm(backend, dtype, device):
    for rows, scales in ((5, ()), (5, (0.22,)), (1, (3,))):
        residual, update = torch.randn(2, rows, 100, device=device).to(dtype)
        weight = torch.randn(100, device=device)
        total = residual.double() + update.double() * (scales[0] if scales else 1)
        normed = backend.fused_add_rms_norm(residual, update, weight, 0.1, *scales)
        assert_near(normed, torch.rms_norm(total, [100], weight.double(), 0.1))
        assert_near(residual, total)
        normed = backend.fused_add_rms_norm(residual, None, weight, 0.0)
        assert_near(normed, torch.rms_norm(total, [100], weight.double(), 0))
        assert normed.dtype == dtype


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


def check_lora(backend, dtype, device):
    """Adapters of other ranks on two parts, one of which some lack, and rows with no adapter."""
    torch.manual_seed(0)
    inputs, parts = 72, [(0, 300), (300, 21)]
    # For each adapter and part: its rank, and whether it has a scale and a shift.
    adapters = [
        [(3, False, False), (16, True, True)],
        [(40, True, False), None],
        [None, (1, False, True)],
        [(0, True, True), (0, False, True)],
    ]
    runs = [(1, 0, 16), (1, 16, 2), (0, 20, 1), (2, 21, 7), (3, 28, 2), (0, 30, 1), (0, 0, 0)]
    x, out = (torch.randn(32, width, device=device).to(dtype) for width in (inputs, 321))
    expected, table, kept = out.double().clone(), torch.zeros(4, 2, LORA_ENTRY, dtype=torch.int64), []

    def address(tensor, wanted):
        kept.append(tensor)
        return backend.lora_address(tensor) if wanted else 0

    for slot, adapter in enumerate(adapters):
        for part, (entry, (first, width)) in enumerate(zip(adapter, parts, strict=True)):
            if entry is None:
                continue
            rank, scaled, shifted = entry
            a, b = (
                torch.randn(shape, device=device).to(dtype) / 4 for shape in ((rank, inputs), (width, rank))
            )
            scale, shift = 1 + scaled * torch.rand(width).to(device), shifted * torch.randn(width).to(device)
            if rank:
                backend.repack_lora(a, b)
            matrices = address(a, rank), address(b, rank)
            vectors = address(scale, scaled), address(shift, shifted)
            table[slot, part] = torch.tensor([*matrices, rank, first, width, *vectors])
            for row, count in [(row, count) for owner, row, count in runs if owner == slot]:
                own = expected[row : row + count, first : first + width]
                own[:] = scale * (own + x[row : row + count].double() @ a.double().T @ b.double().T) + shift
    backend.add_lora(x, out, table.to(device), torch.tensor(runs, dtype=torch.int32, device=device), 40)
    for row in range(len(x)):
        assert_near(out[row], expected[row])
