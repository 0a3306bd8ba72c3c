"""The start-up check of a model whose GEMMs round their inputs to FP8, which amplifies small differences."""

import contextvars
from functools import partial

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from marula.adapters.bank import AdapterBank
from marula.engine import build, cuda_graphs, trial
from marula.engine.paged_engine import PagedEngine
from marula.kernels.cpu.matrix import PanelMatrix
from marula.kernels.linear import pack_linears, rounds_inputs
from marula.settings import Settings


@pytest.fixture
def engine_of(fp8_tensor_cores, monkeypatch):
    monkeypatch.setattr(PanelMatrix, "of", lambda *_: None)
    monkeypatch.setattr(build, "native_backend", lambda device: None)

    def engine_of(layers):
        torch.manual_seed(0)
        sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
        config = LlamaConfig(**sizes, num_hidden_layers=layers, initializer_range=0.15)
        model = LlamaForCausalLM(config).bfloat16().eval()
        pack_linears(model, "fp8")
        assert rounds_inputs(model)
        return build.build_engine(model, AdapterBank(model), Settings(max_model_len=128), 2, "fp8")

    return engine_of


@pytest.fixture
def graphs(monkeypatch):
    """A replay runs in the context of its capture, so it rounds its inputs even during the check."""
    monkeypatch.setattr(cuda_graphs, "capture", lambda work, _: partial(contextvars.copy_context().run, work))
    monkeypatch.setattr(cuda_graphs, "ROW_COUNTS", (8, 72))
    monkeypatch.setattr(build, "uses_cuda_graphs", lambda model: True)


def test_a_deep_model_keeps_the_paged_engine(engine_of):
    assert isinstance(engine_of(layers=12), PagedEngine)


def test_graphs_are_kept_only_because_the_check_allows_for_rounding(engine_of, graphs, monkeypatch):
    assert engine_of(layers=2).runner.graphs
    monkeypatch.setattr(trial, "_FP8_NOISE", 0)
    assert not engine_of(layers=2).runner.graphs


def test_graphs_that_replay_a_stale_step_are_still_dropped(engine_of, graphs, monkeypatch, caplog):
    monkeypatch.setattr(cuda_graphs.CudaGraphs, "_load", lambda self, step: None)
    assert not engine_of(layers=2).runner.graphs
    assert "differ from the plain model's" in caplog.text
