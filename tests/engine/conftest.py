import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from marula.engine import build, cuda_graphs

HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "is_nonzero", "equal", "bincount")
# A tensor made from Python values would be copied to the GPU, which a graph cannot repeat.
HOST_COPY = "lift_fresh"


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        indices = args[1] if "index" in str(operation) and isinstance(args[1], list | tuple) else ()
        by_mask = any(each is not None and each.dtype == torch.bool for each in indices)
        self.seen.append(("nonzero" if by_mask else str(operation), getattr(result, "shape", None)))
        return result


@pytest.fixture
def replays(monkeypatch):
    """Graphs without a GPU. A replay runs the same Python, and must run the operations that were captured."""
    count = []

    def capture(work, pool):
        def run():
            with Operations() as operations, monkeypatch.context() as patch:
                patch.setattr(torch.Tensor, "tolist", None)
                work()
            return operations.seen

        captured = run()
        assert not [name for name, _ in captured if any(read in name for read in (*HOST_READS, HOST_COPY))]

        def replay():
            assert run() == captured
            count.append(1)

        return replay

    monkeypatch.setattr(cuda_graphs, "capture", capture)
    monkeypatch.setattr(cuda_graphs, "ROW_COUNTS", (8, 64))
    monkeypatch.setattr(build, "uses_cuda_graphs", lambda model: True)
    return count
