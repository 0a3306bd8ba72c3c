"""Which encoders get fused layers, and that those answer as the plain ones do."""

import pytest
import torch

from marula.kernels.cpu import operations
from marula.models.parts.encoder_layer import EncoderLayer
from marula.models.parts.projection import Projection
from tests.tiny_classifiers import classifier, classifier_lora, reference_scores
from tests.tiny_encoders import start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INSTANCES = [{"prompt": "The fruit is ripe."}, {"prompt": "Elephants walk a long way for it."}]


def assert_scores(runtime, instances, expected, tolerance=2e-4):
    for result, scores in zip(runtime.predict(instances), expected, strict=True):
        assert result["scores"] == pytest.approx(scores, abs=tolerance)


@pytest.mark.parametrize(
    ("model_type", "shape", "fused"),
    [
        ("bert", {}, True),
        ("bert", {"hidden_act": "gelu_new"}, True),
        ("bert", {"hidden_act": "gelu_10", "initializer_range": 2.0}, True),
        ("distilbert", {"activation": "relu"}, True),
        ("xlm-roberta", {}, True),
        ("electra", {}, True),
        ("roberta-prelayernorm", {}, False),
        ("gpt2", {}, False),
    ],
)
def test_post_norm_layers_are_fused(model_type, shape, fused, tmp_path):
    folder = classifier(tmp_path, model_type, num_hidden_layers=3, **shape)
    runtime = start(folder)
    assert runtime.describe()["engine"]["reason"] is None
    assert (runtime.task.executor.unpadded.fused is not None) == fused
    assert_scores(runtime, INSTANCES, reference_scores(folder, INSTANCES), 2e-3 if shape else 2e-4)


@pytest.mark.parametrize("settings", [{"precision": "bfloat16"}, {"quantization": "int8"}])
def test_narrow_weights_are_fused(settings, tmp_path):
    folder = classifier(tmp_path, num_hidden_layers=3)
    runtime = start(folder, **settings)
    assert runtime.task.executor.unpadded.fused
    assert_scores(runtime, INSTANCES, reference_scores(folder, INSTANCES), 0.03)


@pytest.mark.parametrize("saved", [[], ["LayerNorm"]])
def test_an_adapter_keeps_them_unless_it_trained_a_norm(saved, tmp_path, monkeypatch):
    base = classifier(tmp_path / "base")
    trained = classifier_lora(base, tmp_path / "lora", modules_to_save=saved)
    runtime, calls = start(base, adapters={"lora": str(tmp_path / "lora")}), []
    run = EncoderLayer.run
    monkeypatch.setattr(EncoderLayer, "run", lambda *args: calls.append(len(args[1])) or run(*args))
    mixed = [INSTANCES[0], INSTANCES[1] | {"adapter": "lora"}]
    expected = reference_scores(base, INSTANCES[:1]) + reference_scores(base, INSTANCES[1:], trained)
    assert_scores(runtime, mixed, expected)
    # The base's text keeps its fused layers either way.
    runtime.predict(mixed[:1])
    together, alone = calls
    assert (together == alone) == bool(saved)


def test_layers_that_answer_wrongly_are_dropped_with_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(operations, "gelu", torch.relu)
    folder = classifier(tmp_path)
    runtime = start(folder)
    assert "plain layers" in caplog.text
    assert runtime.describe()["batching"] == "packed"
    assert "differ" in runtime.describe()["engine"]["reason"]
    assert_scores(runtime, INSTANCES, reference_scores(folder, INSTANCES))


def test_the_last_layer_is_spent_on_pooled_tokens(tmp_path, monkeypatch):
    runtime, rows, run = start(classifier(tmp_path)), [], Projection.run
    monkeypatch.setattr(Projection, "run", lambda self, x: rows.append(len(x)) or run(self, x))
    runtime.predict(INSTANCES)
    # The first layer's four GEMMs and the last one's keys and values see every token.
    assert rows == [rows[0]] * 5 + [len(INSTANCES)] * 4
    assert rows[0] > 10


def test_the_callers_autocast_reaches_no_kernel(tmp_path):
    folder = classifier(tmp_path)
    runtime = start(folder)
    runtime.task.executor.unpadded.text_by_text = False
    with torch.autocast("cpu"):
        found = runtime.predict(INSTANCES)
    for result, scores in zip(found, reference_scores(folder, INSTANCES), strict=True):
        assert result["scores"] == pytest.approx(scores, abs=0.03)


def test_layers_quantized_on_load_join_with_no_copy(tmp_path):
    layer = start(classifier(tmp_path), quantization="int8").task.model.bert.encoder.layer[0]
    addresses = [each.matrix.panels.data_ptr() for each in layer.modules() if hasattr(each, "matrix")]
    assert len(addresses) == 6
    assert addresses == sorted(addresses)
