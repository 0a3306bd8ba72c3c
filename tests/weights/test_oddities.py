"""A sound model has no odd headers, so that `inspect` and `pack` stay quick."""

import json

import pytest

from marula.storage import FolderSource
from marula.weights.formats import adapter_tensors, stored_tensors
from marula.weights.oddities import is_odd_adapter, is_odd_checkpoint
from tests import tiny, tiny_classifiers, tiny_families, tiny_seq2seq


def uneven_layers(folder):
    model_type, options = tiny_families.FAMILIES["gemma4"]
    tiny.causal_lm(folder, model_type, **options)


@pytest.mark.parametrize(
    "make", [tiny.causal_lm, tiny_classifiers.classifier, tiny_seq2seq.seq2seq_lm, uneven_layers]
)
def test_a_saved_model_is_not_odd(make, tmp_path):
    make(tmp_path)
    config = json.loads((tmp_path / "config.json").read_bytes())
    assert not is_odd_checkpoint(stored_tensors(FolderSource(tmp_path)), config)


def test_an_adapter_is_odd_only_with_another_rank_than_its_config(tiny_llama, tmp_path):
    tiny.lora(tiny_llama, tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_bytes())
    tensors, base = adapter_tensors(FolderSource(tmp_path)), stored_tensors(FolderSource(tiny_llama))
    assert not is_odd_adapter(tensors, config, base, quantized=False)
    assert is_odd_adapter(tensors, config | {"r": 99}, base, quantized=False)
