"""`marula verify` compares what a classifier serves besides its labels: relevances and zero-shot scores."""

import json

import pytest
import transformers

from marula.archive.references import classification
from marula.tasks.text_classification import task
from marula.tasks.text_classification.reranking import Reranking
from tests.archive.support import altered, entries, having, pack
from tests.tiny_classifiers import classifier, classifier_lora

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FLOAT32 = ("--precision", "float32")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    root = tmp_path_factory.mktemp("reranker")
    folder = classifier(root / "model", labels=("relevant",))
    return folder, pack(root, folder, *FLOAT32)


def test_another_activation_fails_though_the_labels_agree(reranker, verify, tmp_path):
    folder, mar = reranker
    code, checks = verify(mar)
    assert (code, checks["answers of base"]["detail"][:9]) == (0, "7 prompts")
    config = json.loads(entries(mar)["model/config.json"])
    config["sbert_ce_default_activation_function"] = "torch.nn.modules.activation.Softplus"
    other = altered(mar, tmp_path / "other.mar", {"model/config.json": json.dumps(config).encode()})
    assert "answers of base" in having(verify(other, "--against", folder)[1], "failed")
    assert verify(other, "--against", folder, "--prompt", "Only labels")[0] == 0


def test_a_template_that_stops_the_reranking_fails(reranker, verify, tmp_path):
    folder, mar = reranker
    other = altered(mar, tmp_path / "other.mar", {"model/chat_template.jinja": b"Nothing"})
    check = verify(other, "--against", folder)[1]["answers of base"]
    assert check["status"] == "failed" and "chat template" in check["detail"]


def test_without_the_library_reranking_is_unchecked(reranker, verify, monkeypatch):
    monkeypatch.setattr(classification, "is_installed", lambda: False)
    code, checks = verify(reranker[1])
    assert (code, checks["answers of base"]["status"]) == (0, "unchecked")
    assert "pip install" in checks["answers of base"]["detail"]


def test_a_model_that_cannot_rerank_is_verified_as_a_classifier(verify, tmp_path):
    folder = classifier(tmp_path / "model", labels=("reward",))
    (folder / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    check = verify(pack(tmp_path, folder, *FLOAT32))[1]["answers of base"]
    assert (check["status"], check["detail"][:9]) == ("ok", "4 prompts")


def test_an_adapter_reranks_on_a_language_model_with_no_pad_token(tiny_llama, verify, tmp_path, monkeypatch):
    classifier_lora(tiny_llama, tmp_path / "lora", num_labels=1)
    transformers.AutoTokenizer.from_pretrained(tiny_llama, pad_token=None).save_pretrained(tmp_path / "lora")
    mar = pack(tmp_path, tiny_llama, "--adapter", tmp_path / "lora", *FLOAT32)
    check = verify(mar)[1]["answers of default"]
    assert (check["status"], check["detail"][:9]) == ("ok", "7 prompts")
    monkeypatch.setattr(Reranking, "prompt", "A prompt that the source lacks")
    assert "answers of default" in having(verify(mar)[1], "failed")


def test_an_adapters_head_is_verified_on_a_4bit_base_without_one(verify, tmp_path):
    base = classifier(tmp_path / "base", head=False)
    classifier_lora(base, tmp_path / "lora", num_labels=1, target_modules=["query"])
    mar = pack(tmp_path, base, "--adapter", tmp_path / "lora", "--quantization", "4bit", *FLOAT32)
    assert "answers of default" in having(verify(mar)[1], "ok")


def test_a_fault_in_zero_shot_scores_fails(verify, tmp_path, monkeypatch):
    mar = pack(tmp_path, classifier(tmp_path / "model", labels=("entailment", "neutral", "no")), *FLOAT32)
    instance = {"prompt": "A tree", "candidate_labels": "plants, cars", "multi_label": True}
    (tmp_path / "own.jsonl").write_text(json.dumps(instance))
    assert verify(mar, "--prompts", tmp_path / "own.jsonl")[0] == 0
    monkeypatch.setattr(task, "hypotheses", lambda labels, candidates, template: candidates)
    assert "answers of base" in having(verify(mar)[1], "failed")
