"""Each back end's recurrent layers give what transformers does for a whole sequence, however it is cut up."""

import importlib
import random

import psutil
import pytest
import torch
from torch.nn import functional
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from marula.kernels.backends import recurrent_backend
from marula.kernels.recurrent import ConvLayer, DeltaRuleLayer, StateBatch
from tests.kernels.row_cases import assert_near

GPU = torch.cuda.is_available()
# Rows of padding hold any value, which NumPy remarks on in Triton's interpreter.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["cpu", "portable", "triton", "triton-chunked"])
def setting(request, monkeypatch):
    """A back end, its device, the type of its rows, and a length that passes its chunks."""
    cpu = torch.device("cpu")
    if request.param == "cpu":
        return recurrent_backend(cpu), cpu, torch.float32, 70
    if request.param == "portable":
        return recurrent_backend(torch.device("meta")), cpu, torch.float32, 150
    pytest.importorskip("triton")
    backend = importlib.import_module("marula.kernels.cuda.recurrent")
    device = torch.device("cuda" if GPU else "cpu")
    monkeypatch.setattr(backend, "fastest", lambda *_: request.param == "triton-chunked")
    if request.param == "triton-chunked":
        return backend, device, torch.float32, 150 if GPU else 36
    # The interpreter has no bfloat16.
    return backend, device, torch.bfloat16 if GPU else torch.float16, 150 if GPU else 16


def check_in_steps(layer, inputs, expected, run, seed):
    """Prefill with snapshots, two sequences that go on from one snapshot, and decode, all beside padding."""
    length, draw = len(inputs), random.Random(seed)
    fork, stop = draw.randrange(3, length - 6), length - 2
    layer.allocate(7)
    layer.state.fill_(torch.nan)
    # Each is (first position, last position + 1, slot to read, {position: slot to save to}).
    steps = [
        [(0, stop, -1, {fork - 1: 2, stop - 1: 0}), (0, 1, -1, {0: 1})],
        [(fork, fork + 2, 2, {fork + 1: 3}), (stop, stop + 1, 0, {stop: 0}), (fork, fork + 1, 2, {fork: 4})],
        # The first row overwrites the slot that was read, while later rows still depend on it.
        [(1, 4, 1, {1: 1, 3: 5})],
        [(2, 3, 1, {2: 1}), (4, 5, 5, {4: 5}), (stop + 1, length, 0, {stop + 1: 0})],
        [(fork + 2, fork + 3, 3, {fork + 2: 3}), (fork + 1, fork + 2, 4, {fork + 1: 4})],
    ]
    for step in steps:
        runs, positions, save_slots = [], [], []
        for start, end, slot, saves in step:
            runs.append((len(positions), end - start, slot))
            positions += range(start, end)
            save_slots += [saves.get(position, -1) for position in range(start, end)]
        numbers = ([*runs, (0, 0, -1), (0, 0, 0)], [*save_slots, -1])
        batch = StateBatch(*(torch.tensor(each, dtype=torch.int32, device=layer.device) for each in numbers))
        wider = functional.pad(inputs[positions], (3, 2, 0, 1), value=torch.nan).to(layer.device)
        out = run(wider[:, 3:-2], batch).cpu()
        assert out.dtype == inputs.dtype
        for row, position in enumerate(positions):
            assert_near(out[row], expected[position].double())
    assert layer.state[6].isnan().all()


@pytest.mark.parametrize(("channels", "width", "biased"), [(530, 4, False), (37, 3, True), (5, 1, True)])
def test_convolution(setting, channels, width, biased):
    backend, device, dtype, length = setting
    torch.manual_seed(channels)
    x, weight = torch.randn(length, channels).to(dtype), torch.randn(channels, width)
    bias = torch.randn(channels) if biased else None
    expected = qwen.causal_conv1d_fn(x.float().T[None], weight, bias, None if biased else "silu")[0].T
    layer = ConvLayer(weight, bias, not biased, dtype, device)
    check_in_steps(layer, x, expected, lambda rows, batch: backend.causal_conv1d(rows, layer, batch), width)


@pytest.mark.parametrize("shape", [(2, 4, 7, 5), (1, 1, 72, 40), (1, 3, 128, 128)], ids=str)
def test_gated_delta_rule(setting, shape):
    backend, device, dtype, length = setting
    if "cuda" in backend.__name__ and not GPU and shape[2] == 128:
        pytest.skip("too slow in the interpreter")
    key_heads, heads, key_dim, value_dim = shape
    torch.manual_seed(key_dim)
    widths = [key_heads * key_dim] * 2 + [heads * value_dim] * 2 + [heads] * 2
    inputs = torch.randn(length, sum(widths))
    # Gates at their extremes, and a key of zeros.
    inputs[5, -2 * heads :], inputs[9, -2 * heads :], inputs[12, widths[0] : 2 * widths[0]] = 3000, -30, 0
    inputs = inputs.to(dtype)
    a_log, dt_bias = torch.linspace(-4, 1, heads), torch.randn(heads)
    norm = qwen.Qwen3_5RMSNormGated(value_dim, 1e-3).requires_grad_(False)
    norm.weight.normal_()

    query, key, value, z, b, a = inputs.float()[None].split(widths, -1)
    attended, _ = qwen.torch_recurrent_gated_delta_rule(
        *(each.unflatten(2, (-1, key_dim)) for each in (query, key)),
        value.unflatten(2, (heads, -1)),
        g=-a_log.exp() * functional.softplus(a + dt_bias),
        beta=b.sigmoid(),
        use_qk_l2norm_in_kernel=True,
    )
    expected = norm(attended, z.view_as(attended))[0].flatten(1)

    layer = DeltaRuleLayer(*shape, a_log, dt_bias, norm.weight, 1e-3, device)

    def run(rows, batch):
        return backend.gated_delta_rule(*rows.split([sum(widths[:3]), *widths[3:]], 1), layer, batch)

    check_in_steps(layer, inputs, expected, run, key_dim)
    assert layer.state_bytes == layer.state[0].nbytes


def test_the_timing_of_chunks_leaves_the_layer_s_state_alone(monkeypatch):
    pytest.importorskip("triton")
    from marula.kernels.cuda import recurrent

    device = torch.device("cuda" if GPU else "cpu")
    layer = DeltaRuleLayer(1, 1, 8, 8, torch.zeros(1), torch.zeros(1), torch.ones(8), 1e-6, device)
    layer.allocate(2)
    layer.state.zero_()
    monkeypatch.setattr(recurrent, "_TRIAL_LENGTH", 9)
    monkeypatch.setattr(
        recurrent, "fastest", lambda key, device, ways: assert_near(ways[True](), ways[False]())
    )
    recurrent._chunks_win(layer, torch.float32)
    assert not layer.state.any()


def test_untouched_slots_cost_no_memory_on_a_cpu():
    layer = DeltaRuleLayer(4, 4, 128, 128, *torch.zeros(2, 4), torch.ones(128), 1e-6, torch.device("cpu"))
    before = psutil.Process().memory_info().rss
    layer.allocate(2**30 // layer.state_bytes)
    assert psutil.Process().memory_info().rss - before < 2**26
