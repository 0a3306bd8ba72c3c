"""The choice between kernels, with made-up times in place of a GPU's."""

import itertools

import pytest
import torch
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from marula.kernels import autotune, device_gemm, experts
from marula.kernels.device_matrix import DeviceMatrix
from marula.kernels.formats import Weights
from marula.kernels.stock_experts import StockExperts
from tests.kernels.expert_cases import random_case
from tests.kernels.row_cases import assert_near
from tests.kernels.weight_cases import random_weights

CPU, ONES = torch.device("cpu"), torch.ones(4)


@pytest.fixture
def later_is_faster(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr(autotune, "_winners", {})
    monkeypatch.setattr(autotune, "_milliseconds", lambda candidate, device: 0.5 ** next(clock))
    for module in (autotune, device_gemm, experts):
        monkeypatch.setattr(module, "can_time", lambda device: True)


@pytest.fixture
def interpreted(later_is_faster, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the tests marked gpu make the real choice")
    gemm = pytest.importorskip("marula.kernels.cuda.gemm")
    for module in (device_gemm, experts):
        monkeypatch.setattr(module, "triton_gemm", lambda device: gemm)
    monkeypatch.setattr(device_gemm, "_ROW_COUNTS", (2,))
    monkeypatch.setattr(experts, "_TOKEN_COUNTS", (1,))


def test_a_kernel_that_is_wrong_or_fails_never_wins(later_is_faster):
    candidates = {
        "trusted": lambda: ONES,
        "right": lambda: ONES * 1.01,
        "wrong": lambda: ONES * 2,
        "broken": lambda: ONES * torch.nan,
        "failing": lambda: ONES @ ONES[:3],
    }
    assert autotune.fastest("key", CPU, candidates) == "right"


def test_a_token_that_is_nearly_right_is_wrong(later_is_faster):
    tokens = torch.tensor([50_000, 90_000])
    candidates = {"trusted": lambda: tokens, "right": tokens.clone, "next": lambda: tokens + 1}
    assert autotune.fastest("key", CPU, candidates) == "right"


def test_the_winner_is_remembered_for_when_nothing_can_be_timed(later_is_faster, monkeypatch):
    autotune.fastest("timed", CPU, dict.fromkeys("ab", lambda: ONES))
    monkeypatch.setattr(autotune, "can_time", lambda device: False)
    never = dict.fromkeys("ab", lambda: pytest.fail("it ran"))
    assert [autotune.fastest(key, CPU, never) for key in ("timed", "new")] == ["b", "a"]


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_a_layer_takes_the_fused_gemm_where_it_wins(interpreted, format):
    weights, dense = random_weights(format, 16, 128, 32, True)
    layer, x = device_gemm.DeviceGemm(DeviceMatrix.of(weights, torch.float32)), torch.randn(5, 128)
    assert_near(layer(x), x.double() @ dense.T + weights.bias)
    assert [way.func for way in layer._chosen] == [layer._fused]


def test_torchs_fp8_gemm_rounds_each_row_by_itself(fp8_tensor_cores):
    weight, bias, x = (torch.randn(shape).bfloat16() for shape in ((32, 64), (32,), (3, 64)))
    weights = DeviceMatrix.of(Weights.quantized(weight, bias, "fp8"), torch.bfloat16)
    layer, exact = device_gemm.DeviceGemm(weights), x.float() @ weights.unpack().dense(torch.float32).T + bias
    assert 0.01 < (layer(x) - exact).norm() / exact.norm() < 0.05
    torch.testing.assert_close(layer(torch.cat((x, 1000 * x)))[:3], layer(x))


def test_a_timed_shape_needs_no_sample(later_is_faster, monkeypatch):
    matrix = DeviceMatrix.of(random_weights("int4", 16, 128, 32, True)[0], torch.float32)
    monkeypatch.setattr(device_gemm, "_ROW_COUNTS", (2,))
    device_gemm.DeviceGemm(matrix)(x := torch.randn(5, 128))
    monkeypatch.setattr(device_gemm, "sample_rows", lambda *_: pytest.fail("it made a sample"))
    device_gemm.DeviceGemm(matrix)(x)


def test_the_probe_of_stock_experts_times_nothing(monkeypatch):
    config = MixtralConfig(hidden_size=16, intermediate_size=16, num_local_experts=4)
    stock, timed = StockExperts.find(MixtralExperts(config)), []

    def replacement(*arguments):
        timed.append(autotune.can_time(torch.device("cuda")))
        return stock.experts(*arguments)

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    stock.agrees(replacement)
    assert timed == [False] and autotune.can_time(torch.device("cuda"))


def test_experts_take_the_grouped_gemm_where_it_wins(interpreted):
    case = random_case("float", 1, 2, 1, 0)
    run = experts.DeviceExperts(*case.matrices(torch.float32), case.gate)
    case.check(run, torch.float32, 1e-5)
    assert [way.func.__name__ for way in run._chosen] == ["run_experts"]
