import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from marula.errors import ModelError
from marula.kernels.experts import PackedExperts
from marula.models import placement
from marula.quantization.int4 import int4_linear
from tests.kernels.expert_cases import random_case
from tests.quantization import checkpoints
from tests.quantization.checkpoints import (
    FIXTURES,
    FORMAT_NAMES,
    FORMATS,
    NAMES,
    distance,
    load,
    random_weights,
)

pytestmark = pytest.mark.gpu
PRECISIONS = [torch.bfloat16, torch.float16, torch.float32]


@pytest.mark.parametrize(
    ("outputs", "inputs", "group_size"),
    [(64, 64, 32), (48, 96, 32), (192, 576, 64), (1024, 4096, 128), (4096, 11008, 128), (256, 2048, 2048)],
)
@pytest.mark.parametrize("act_order", [False, True])
def test_any_number_of_rows_gives_the_dense_gemm(outputs, inputs, group_size, act_order):
    weights, dense = random_weights(outputs, inputs, group_size, act_order, bias=True, device="cuda")
    for dtype in PRECISIONS:
        layer = int4_linear(weights, dtype)
        torch.testing.assert_close(layer.dense_weight(), dense.to(dtype), rtol=0.01, atol=1e-5)
        for rows in (1, 7, 64, 257):
            batch = torch.randn(rows, inputs, device="cuda", dtype=dtype)
            assert (
                distance(layer(batch), functional.linear(batch.float(), dense, weights.bias.float())) < 0.01
            )


def test_a_shape_that_the_kernel_does_not_take():
    weights, dense = random_weights(24, 40, 16, device="cuda")
    batch = torch.randn(3, 40, device="cuda")
    assert distance(int4_linear(weights, torch.float32)(batch), batch @ dense.T) < 1e-3


def test_a_layer_can_be_captured_in_a_graph():
    weights, dense = random_weights(256, 1024, 128, act_order=True, device="cuda")
    layer = int4_linear(weights, torch.bfloat16)
    batch, graph = torch.zeros(4, 1024, device="cuda", dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    layer(batch)
    with torch.cuda.graph(graph):
        outputs = layer(batch)
    batch.normal_()
    graph.replay()
    assert distance(outputs, batch.float() @ dense.T) < 0.01


@pytest.mark.parametrize("dtype", PRECISIONS)
@pytest.mark.parametrize("name", NAMES)
def test_answers_as_the_tool_that_wrote_the_checkpoint(name, dtype):
    expected, model = checkpoints.expected(name), load(FIXTURES / name, dtype, "cuda:0")
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"cuda"}
    assert distance(model(expected["input_ids"].cuda()).logits, expected["logits"]) < 0.08


def test_a_model_that_the_gpus_cannot_hold_is_refused():
    with pytest.raises(ModelError, match=r"the weights need 100000\.0 GB"):
        placement.place(10**14, torch.device("cuda", 0))


@pytest.mark.parametrize("name", FORMAT_NAMES)
def test_each_format_answers_as_its_tool(name):
    expected = load_file(FORMATS / "expected" / f"{name}.safetensors")
    model = load(FORMATS / name, torch.bfloat16, "cuda:0")
    assert distance(model(expected["input_ids"].cuda()).logits, expected["logits"]) < 0.12


@pytest.mark.parametrize("format", ["float", "int8", "fp8", "int4", "fp4"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_experts_can_be_captured_in_a_graph(format, tokens):
    case = random_case(format, tokens, 8, 2, 32, "cuda")
    experts = PackedExperts(case.gate_up, case.down, case.gate, case.count, torch.bfloat16)
    case.check(experts, torch.bfloat16, 0.03)
    inputs, graph = [torch.zeros_like(each) for each in case.inputs], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = experts(inputs[0].bfloat16(), *inputs[1:])
    for buffer, values in zip(inputs, case.inputs, strict=True):
        buffer.copy_(values)
    graph.replay()
    assert distance(outputs, case.expected) < 0.03
