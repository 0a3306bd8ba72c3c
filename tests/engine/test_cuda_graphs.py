"""The graphs' bookkeeping, without a GPU: a replay runs the same kernels on the same fixed buffer."""

import dataclasses

import pytest
import torch

from marula.engine import cuda_graphs
from marula.kernels.cpu import operations
from tests import tiny
from tests.engine.support import runtime_for, texts_of


@pytest.fixture
def replays(monkeypatch):
    count = []

    def record(work, pool):
        result = work()
        return lambda: count.append(result.copy_(work())), result

    attention = operations.attention

    def padded_attention(qkv, layer, batch, rotation):
        """What the Triton kernels do themselves: skip padding, and read the table as a flat one."""
        real = int((batch.slots >= 0).sum())
        table = batch.block_table[:, :1].expand(-1, 16)
        tiles = batch.tiles[batch.tiles[:, 2] > 0]
        out = attention(
            qkv[:real], layer, dataclasses.replace(batch, block_table=table, tiles=tiles), rotation
        )
        return torch.cat([out, out.new_full((len(qkv) - real, out.shape[1]), torch.nan)])

    monkeypatch.setattr(cuda_graphs, "record", record)
    monkeypatch.setattr(cuda_graphs, "_ROW_COUNTS", (1, 4, 16, 64, 256))
    monkeypatch.setattr(operations, "attention", padded_attention)
    monkeypatch.setattr(operations, "SHORT_RUN", 8)
    monkeypatch.setattr(operations, "TILE_TOKENS", 64)
    return count


def test_padded_steps_answer_as_peft_does(tiny_llama, tiny_adapters, replays):
    runtime = runtime_for(tiny_llama, device="cpu", adapters={"two": str(tiny_adapters["two"])})
    engine, prompts = runtime.task.engine, tiny.prompts(7)
    with torch.inference_mode():
        engine.runner.graphs = cuda_graphs.Graphs(engine.runner.fused, runtime.device, 16, engine._sizes)
    assert texts_of(runtime, prompts, max_tokens=20) == tiny.reference_texts(tiny_llama, prompts, 20)
    assert len(replays) >= 19

    two = tiny.reference_texts(tiny_llama, prompts, 20, tiny_adapters["two"])
    assert texts_of(runtime, prompts, max_tokens=20, adapter="two") == two
    # The first adapter left most projections alone, so its graphs must not serve this one.
    before = dict(engine.runner.graphs._recordings)
    runtime.task.load_adapter("two", tiny_adapters["one"])
    one = tiny.reference_texts(tiny_llama, prompts, 20, tiny_adapters["one"])
    assert texts_of(runtime, prompts, max_tokens=20, adapter="two") == one
    after = engine.runner.graphs._recordings
    assert all((after.get(shape) is each) != shape.adapters for shape, each in before.items())
