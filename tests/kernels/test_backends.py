import pytest
import torch

from marula.kernels import backends, portable_recurrent


def test_a_t4_gets_no_triton_kernel_and_an_l4_does(monkeypatch):
    pytest.importorskip("triton")
    from marula.kernels.cuda import gemm, operations

    t4, l4 = torch.device("cuda", 75), torch.device("cuda", 89)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(device.index, 10))
    # Triton's trial would pass: it is the card's age that decides.
    monkeypatch.setattr(torch, "arange", lambda *limits, device: torch.ones(16))
    monkeypatch.setattr(gemm, "gemv", lambda x, weights, bias: x @ weights.T)
    monkeypatch.setattr(backends, "triton_gemm", backends.triton_gemm.__wrapped__)

    assert backends.native_backend(l4) is operations
    assert backends.triton_gemm(l4) is gemm
    with pytest.raises(NotImplementedError, match=r"compute capability 8\.0"):
        backends.native_backend(t4)
    assert backends.triton_gemm(t4) is None
    assert backends.recurrent_backend(t4) is portable_recurrent
