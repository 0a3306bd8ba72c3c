"""Reranking is compared with CrossEncoder, and zero-shot labels with transformers' pipeline."""

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from marula.errors import BadRequest
from tests import tiny
from tests.tiny_classifiers import classifier, classifier_lora
from tests.tiny_encoders import add_modules, short_texts, start

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DOCUMENTS = [*short_texts(3), "", tiny.TEXT]
IDENTITY = "torch.nn.modules.linear.Identity"
CANDIDATES = [f"topic {number}" for number in range(11)]
ANY_ROLE = (
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}Relevant?{% endif %}"
)
IN_PARTS = "Q: {{ messages[0].content[0].text }} D: {{ messages[1].content[0].text }} Relevant?"


def assert_relevance(runtime, encoder):
    pairs = [*(("Which fruit?", each) for each in DOCUMENTS), (tiny.TEXT * 9, tiny.TEXT[7:] * 9)]
    results = runtime.predict([{"query": query, "prompt": text, "truncate": True} for query, text in pairs])
    wanted = encoder.predict(pairs, batch_size=1).tolist()
    assert [each["relevance_score"] for each in results] == pytest.approx(wanted, abs=1e-4)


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
    (folder / "chat_template.jinja").unlink()
    if config is None:
        options = {"prompts": {"find": "Find: "}, "default_prompt_name": "find", "max_length": 50}
        saving = CrossEncoder(str(folder), activation_fn=torch.nn.Tanh(), **options)
        saving.save(str(folder := tmp_path / "saved"), create_model_card=False)
    assert_relevance(runtime := start(folder), CrossEncoder(str(folder), device="cpu"))
    assert runtime.describe()["features"] == ["rerank"]


@pytest.mark.parametrize(
    ("template", "model_type", "side"),
    [(ANY_ROLE, "bert", "right"), (ANY_ROLE, "llama", "left"), (IN_PARTS, "llama", "right")],
)
def test_a_pair_goes_through_the_chat_template(template, model_type, side, tmp_path):
    folder = classifier(tmp_path, model_type, labels=("relevant",))
    options = {"chat_template": template, "truncation_side": side}
    transformers.AutoTokenizer.from_pretrained(folder, **options).save_pretrained(folder)
    assert_relevance(start(folder), CrossEncoder(str(folder), device="cpu"))


@pytest.mark.parametrize("options", [{"add_generation_prompt": True}, {"restore_suffix": False}])
def test_a_saved_reranker_keeps_its_prompt_and_template_options(options, tmp_path):
    folder = classifier(tmp_path / "model", "llama", labels=("relevant",))
    (folder / "chat_template.jinja").write_text(ANY_ROLE)
    saving = CrossEncoder(
        str(folder), prompts={"find": "Find it."}, default_prompt_name="find", max_length=70
    )
    saving[0].processing_kwargs = {"chat_template": options}
    saving.save(saved := str(tmp_path / "saved"), create_model_card=False)
    assert_relevance(start(saved), CrossEncoder(saved, device="cpu"))


def test_an_embedders_modules_mean_nothing_to_a_reranker(tmp_path):
    folder = add_modules(classifier(tmp_path, labels=("relevant",)))
    assert_relevance(start(folder, task="text-classification"), CrossEncoder(str(folder), device="cpu"))


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content }}", "leaves out the role document"),
        ("{{ raise_exception('Roles must alternate') }}", "fails: Roles must alternate"),
    ],
)
def test_a_template_that_cannot_carry_a_pair_is_refused_until_an_adapter_replaces_it(
    template, cause, tmp_path
):
    folder, adapter = classifier(tmp_path / "base", labels=("relevant",)), tmp_path / "lora"
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match="cannot carry"):
        CrossEncoder(str(folder), device="cpu").predict([("a", "b")])
    classifier_lora(folder, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    options = {"chat_template": ANY_ROLE, "model_max_length": 70}
    for each in (adapter, tmp_path / "merged"):
        transformers.AutoTokenizer.from_pretrained(folder, **options).save_pretrained(each)
    runtime = start(folder, adapter=str(adapter))
    with pytest.raises(BadRequest, match=f"cannot rerank: the model's chat template {cause}"):
        runtime.predict([{"query": "a", "prompt": "b", "adapter": "base"}])
    assert runtime.predict([{"prompt": "b", "adapter": "base"}])[0]["label"] == "relevant"
    assert_relevance(runtime, CrossEncoder(str(tmp_path / "merged"), device="cpu"))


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
