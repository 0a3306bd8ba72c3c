"""Reranking is compared with CrossEncoder, and zero-shot labels with transformers' pipeline."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from marula.errors import BadRequest
from tests import tiny
from tests.tiny_classifiers import classifier
from tests.tiny_encoders import short_texts, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOCUMENTS = [*short_texts(3), "", tiny.TEXT]
IDENTITY = "torch.nn.modules.linear.Identity"
CANDIDATES = [f"topic {number}" for number in range(11)]


@pytest.mark.parametrize(
    "config",
    [
        {"problem_type": "regression"},
        {"sbert_ce_default_activation_function": IDENTITY},
        {"sentence_transformers": {"activation_fn": IDENTITY, "version": "4.0.0"}},
        None,
    ],
)
def test_relevance_is_the_cross_encoders(config, tmp_path):
    folder = classifier(tmp_path / "model", labels=("relevant",), **config or {})
    # With one, CrossEncoder would send the pair through it.
    (folder / "chat_template.jinja").unlink()
    if config is None:
        options = {"prompts": {"find": "Find: "}, "default_prompt_name": "find", "max_length": 50}
        saving = CrossEncoder(str(folder), activation_fn=torch.nn.Tanh(), **options)
        saving.save(str(folder := tmp_path / "saved"), create_model_card=False)
    runtime, query = start(folder), "Which fruit?"
    results = runtime.predict([{"query": query, "prompt": each, "truncate": True} for each in DOCUMENTS])
    wanted = CrossEncoder(str(folder), device="cpu").predict([(query, each) for each in DOCUMENTS])
    assert [each["relevance_score"] for each in results] == pytest.approx(wanted.tolist(), abs=1e-4)
    assert runtime.describe()["features"] == ["rerank"]


def test_a_reranker_with_a_template_for_pairs_is_refused(tmp_path):
    folder = classifier(tmp_path, labels=("relevant",))
    turn = "{{ (messages | selectattr('role', 'eq', '%s') | first).content }}"
    (folder / "chat_template.jinja").write_text(f"Query: {turn % 'query'} Document: {turn % 'document'}")
    runtime = start(folder)
    with pytest.raises(BadRequest, match=r"cannot rerank: .* chat template"):
        runtime.predict([{"query": "a", "prompt": "b"}])
    assert runtime.predict([{"prompt": "b"}])[0]["label"] == "relevant"


@pytest.fixture(scope="module", params=[("contradiction", "neutral", "entailment"), ("ENTAILMENT", "not")])
def entailing(request, tmp_path_factory):
    labels = request.param
    label2id = {name: index for index, name in enumerate(labels)}
    folder = classifier(tmp_path_factory.mktemp("nli"), labels=labels, label2id=label2id)
    transformers.AutoTokenizer.from_pretrained(folder, model_max_length=40).save_pretrained(folder)
    return start(folder), transformers.pipeline("zero-shot-classification", str(folder), device="cpu")


@pytest.mark.parametrize(
    "options",
    [
        {"candidate_labels": CANDIDATES},
        {"candidate_labels": "fruit, trees", "multi_label": True},
        {
            "candidate_labels": ["fruit"],
            "hypothesis_template": "It is all about {}, and nothing else at all.",
        },
    ],
)
def test_zero_shot_scores_are_the_pipelines(entailing, options):
    (runtime, classify), texts = entailing, ["Elephants eat it.", tiny.TEXT]
    assert runtime.describe()["features"] == ["zero-shot"]
    results = runtime.predict([{"prompt": text, "truncate": True} | options for text in texts])
    for text, result in zip(texts, results, strict=True):
        wanted = classify(text, **options)
        assert result["scores"] == pytest.approx(
            dict(zip(wanted["labels"], wanted["scores"], strict=True)), abs=1e-4
        )
        assert result["label"] == wanted["labels"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"candidate_labels": ["a", "a"]}, "candidate_labels: one of them is repeated"),
        ({"candidate_labels": " , "}, "candidate_labels: .*at least 1"),
        ({"candidate_labels": ["a"], "hypothesis_template": "{0:>999}"}, "hypothesis_template: it must hold"),
        ({"candidate_labels": ["a", "b " * 50]}, "candidate_labels: one makes a hypothesis"),
        ({"candidate_labels": ["a"], "prompt": tiny.TEXT}, "prompt: it has .* the model reads 40"),
        ({"candidate_labels": ["a"], "text_pair": "b"}, "give either this or text_pair"),
        ({"multi_label": True}, "only with candidate_labels"),
        ({"query": "a"}, "query: this model cannot rerank: it has . outputs"),
    ],
)
def test_bad_instances(entailing, options, message):
    with pytest.raises(BadRequest, match=message):
        entailing[0].predict([{"prompt": "a"} | options])
