"""Every answer is compared with transformers' pipeline, and PEFT, run on that text alone."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from marula.errors import BadRequest, ModelError
from marula.messages import Request
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers
from tests.tiny_classifiers import classifier, classifier_lora, reference_scores

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INSTANCES = [
    *({"prompt": prompt[:200]} for prompt in tiny.prompts(8)),
    {"prompt": "The fruit is ripe.", "text_pair": "Elephants eat it."},
    {"prompt": "A pad <pad> in the middle"},
    {"prompt": "and at the end<pad><pad>"},
    {"prompt": ""},
]
DECODER = {"num_key_value_heads": 2, "head_dim": 8}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
# The model type, its settings, and how it is batched.
MODELS = {
    "bert": ("bert", {}, "packed"),
    "one layer": ("bert", {"num_hidden_layers": 1}, "packed"),
    "distilbert": ("distilbert", {}, "packed"),
    "roberta": ("roberta", {}, "packed"),
    "electra": ("electra", {}, "packed"),
    "modernbert": ("modernbert", {"local_attention": 64, "classifier_pooling": "cls"}, "packed"),
    "narrow window": ("modernbert", {"local_attention": 16, "classifier_pooling": "cls"}, "packed"),
    "mean pooling": ("modernbert", {"classifier_pooling": "mean"}, "padded"),
    "albert": ("albert", {}, "padded"),
    "deberta": ("deberta-v2", {"relative_attention": True, "pooler_hidden_size": 32}, "padded"),
    "bart": ("bart", {}, "padded"),
    "fnet": ("fnet", {}, "equal-length"),
    "gpt2 with no pad": ("gpt2", {"pad_token_id": None}, "packed"),
    "bloom with no pad": ("bloom", {"pad_token_id": None}, "padded"),
    "llama": ("llama", DECODER, "packed"),
    "window": ("mistral", DECODER | {"sliding_window": 40, "pad_token_id": None}, "packed"),
    "gemma3": ("gemma3_text", DECODER | {"sliding_window": 40, "sliding_window_pattern": 2}, "packed"),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 50}, "packed"),
}


def start(model, **settings):
    given = {"model": str(model), "task": "text-classification", "device": "cpu", "precision": "float32"}
    return Runtime(Settings(**given | settings))


def assert_scores(results, expected, tolerance=2e-4):
    for result, scores in zip(results, expected, strict=True):
        assert result["scores"] == pytest.approx(scores, abs=tolerance)
        assert result["index"] == result["logits"].index(max(result["logits"]))
        assert result["label"] == max(result["scores"], key=result["scores"].get)
        assert result["label"] == list(result["scores"])[result["index"]]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def served(bert):
    return start(bert)


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_gives_each_texts_own_scores(name, tmp_path, monkeypatch):
    model_type, overrides, batching = MODELS[name]
    folder = classifier(tmp_path, model_type, **overrides)
    runtime, expected = start(folder), reference_scores(folder, INSTANCES)
    assert runtime.describe()["batching"] == batching
    assert (
        bool(runtime.describe()["engine"]["reason"])
        == runtime.stats()["engine_fallback"]
        == (batching != "packed")
    )
    if name != "bart":
        # The retry of single texts would hide a batch that fails.
        run, seen = runtime.task.executor._run, []
        monkeypatch.setattr(runtime.task.executor, "_run", lambda texts: seen.extend(texts) or run(texts))
    assert_scores(runtime.predict(INSTANCES), expected)
    assert name == "bart" or len(seen) == len(INSTANCES)
    if batching == "packed":
        runtime.task.executor.unpadded.text_by_text = False  # as on a GPU
        assert_scores(runtime.predict(INSTANCES), expected)
        assert len(seen) == 2 * len(INSTANCES)


@pytest.mark.parametrize(
    ("problem_type", "count"),
    [("regression", 1), ("regression", 3), ("multi_label_classification", 4), (None, 1), (None, 2)],
)
def test_scores_follow_the_problem_type(problem_type, count, tmp_path):
    folder = classifier(tmp_path, labels="wxyz"[:count], problem_type=problem_type)
    assert_scores(start(folder, task=None).predict(INSTANCES[:3]), reference_scores(folder, INSTANCES[:3]))


@given(st.lists(st.text(max_size=12), min_size=2, max_size=5))
def test_company_changes_no_answer(served, prompts):
    instances = [{"prompt": prompt} for prompt in prompts]
    assert_scores(served.predict(instances), [served.predict([each])[0]["scores"] for each in instances])


def test_waiting_requests_share_a_step(served):
    for name in "abc":
        served.submit(Request(name, [{"prompt": f"short {name}"}]))
    assert [event.request_id for event in served.step() if event.result] == ["a", "b", "c"]


@pytest.mark.parametrize(("model_type", "context"), [("bert", 160), ("roberta", 159)])
def test_a_long_text_is_cut_only_when_asked(model_type, context, tmp_path):
    folder, long = classifier(tmp_path, model_type), {"prompt": tiny.TEXT * 2, "text_pair": "Is it long?"}
    runtime = start(folder)
    with pytest.raises(BadRequest, match=rf"instances\[0\].prompt: it has \d{{3}} tokens.*reads {context}"):
        runtime.predict([long])
    expected = reference_scores(folder, [long], truncation=True, max_length=context)
    assert_scores(runtime.predict([long | {"truncate": True}]), expected)


@pytest.mark.parametrize("name", ["bert", "roberta", "deberta", "llama"])
def test_adapters_with_their_own_heads_share_a_batch(name, tmp_path):
    model_type, overrides, _ = MODELS[name]
    base = classifier(tmp_path / "base", model_type, **overrides)
    trained = {
        "same": classifier_lora(base, tmp_path / "same", 1),
        "wide": classifier_lora(base, tmp_path / "wide", 2, num_labels=5, use_dora=True),
        "named": classifier_lora(base, tmp_path / "named", 3, num_labels=2),
    }
    trained["named"].config.id2label = {0: "spam", 1: "été"}
    trained["named"].config.problem_type = "multi_label_classification"
    trained["named"].config.save_pretrained(tmp_path / "named")
    runtime = start(base, adapters={name: str(tmp_path / name) for name in trained})

    names = [*trained, "base"] * 3
    instances = [each | {"adapter": name} for each, name in zip(INSTANCES, names, strict=True)]
    expected = [reference_scores(base, [each], trained.get(each["adapter"]))[0] for each in instances]
    assert_scores(runtime.predict(instances), expected)


@pytest.mark.parametrize("labels", [None, "x", "xyz"])
def test_an_adapter_with_one_output_and_no_config_is_a_regression(labels, tmp_path):
    base = classifier(tmp_path / "base", labels=labels or "", head=bool(labels))
    trained = classifier_lora(base, tmp_path / "lora", num_labels=1)
    raw = trained(**tiny_classifiers._tokenizer("bert")("The fruit", return_tensors="pt")).logits[0].tolist()
    [result] = start(tmp_path / "lora").predict([{"prompt": "The fruit"}])
    assert list(result["scores"].values()) == result["logits"] == pytest.approx(raw, abs=1e-4)


def test_a_long_pair_is_cut_without_pairing_its_leftovers(served, monkeypatch):
    # Counted and not measured: the tokenizer's own truncation would leave thousands of pairs of pieces.
    leftovers, tokenizer = [], served.task.base.tokenizer
    call = type(tokenizer).__call__

    def counting(*args, **options):
        encoded = call(*args, **options)
        leftovers.extend(encoded.encodings[0].overflowing)
        return encoded

    monkeypatch.setattr(type(tokenizer), "__call__", counting)
    served.predict([{"prompt": tiny.TEXT * 30, "text_pair": tiny.TEXT * 30, "truncate": True}])
    assert not leftovers


def test_random_weights_are_never_served(tmp_path):
    base = classifier(tmp_path / "base", "distilbert", head=False)
    with pytest.raises(ModelError, match=r"no trained classification head"):
        start(base)
    classifier_lora(
        base, tmp_path / "half", task_type=None, target_modules=["q_lin"], modules_to_save=["classifier"]
    )
    with pytest.raises(ModelError, match=r"neither the base nor the adapter.*pre_classifier\.weight"):
        start(base, adapter=str(tmp_path / "half"))

    trained = classifier_lora(base, tmp_path / "whole", num_labels=4)
    expected = reference_scores(base, INSTANCES, trained)
    assert_scores(start(tmp_path / "whole", task=None).predict(INSTANCES), expected)
    runtime = start(base, adapter_root=str(tmp_path))
    assert_scores(runtime.predict([each | {"adapter": "whole"} for each in INSTANCES]), expected)
    for adapter, message in [(None, "no trained head"), ("half", "would be random")]:
        with pytest.raises(BadRequest, match=message):
            runtime.predict([{"prompt": "x", "adapter": adapter}])


def test_an_adapter_that_must_be_merged_keeps_its_head(tmp_path):
    base = classifier(tmp_path / "base", head=False)
    trained = classifier_lora(base, tmp_path / "olora", num_labels=4, init_lora_weights="olora")
    assert_scores(start(tmp_path / "olora").predict(INSTANCES), reference_scores(base, INSTANCES, trained))


def test_an_adapter_brings_its_tokenizer_and_new_tokens(bert, tmp_path):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(bert)
    tokenizer.add_tokens(["[ENTITY]"])
    model = AutoModelForSequenceClassification.from_pretrained(bert)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    trained = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    trained.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    instance = {"prompt": "The [ENTITY] tree"}
    results = start(bert, adapter=str(tmp_path)).predict([instance, instance | {"adapter": "base"}])
    assert_scores(
        results, reference_scores(tmp_path, [instance], trained) + reference_scores(bert, [instance])
    )


def test_labels_that_do_not_fit_the_head_are_refused(bert, tmp_path):
    classifier_lora(bert, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"id2label": {"0": "only"}}))
    with pytest.raises(ModelError, match="head's 3 labels"):
        start(bert, adapter=str(tmp_path))


def test_a_repeated_label_loses_no_score(tmp_path):
    [result] = start(classifier(tmp_path, labels="aab")).predict([{"prompt": "x"}])
    assert list(result["scores"]) == ["a_0", "a_1", "b"]


def test_logits_that_are_not_finite_fail_only_their_request(tmp_path):
    path = classifier(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["bert.embeddings.word_embeddings.weight"][tiny.tokenizer()("~")["input_ids"][-1]] = torch.nan
    save_file(tensors, path)
    runtime = start(tmp_path)
    runtime.submit(Request("bad", [{"prompt": "~"}]))
    runtime.submit(Request("good", [INSTANCES[1]]))
    bad, good = runtime.step()
    assert "not finite" in str(bad.error)
    assert_scores([good.result], reference_scores(tmp_path, [INSTANCES[1]]))


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bfloat16"}, {"precision": "float16"}, {"quantization": "int8"}, {"quantization": "8bit"}],
    ids=str,
)
def test_lower_precisions_stay_close_and_packed(settings, bert, tmp_path):
    trained = classifier_lora(bert, tmp_path, num_labels=4)
    runtime = start(bert, adapter=str(tmp_path), **settings)
    assert runtime.describe()["batching"] == "packed"
    assert_scores(runtime.predict(INSTANCES), reference_scores(bert, INSTANCES, trained), tolerance=0.05)


def test_mean_pooling_is_found_in_16_bits_even_where_it_changes_little(tmp_path):
    path = classifier(tmp_path, "modernbert", classifier_pooling="mean") / "model.safetensors"
    tensors = load_file(path)
    save_file(tensors | {"classifier.bias": tensors["classifier.bias"] + 30}, path)
    assert start(tmp_path, precision="bfloat16").describe()["batching"] == "padded"


@pytest.mark.hub
def test_distilbert_sst2():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    runtime, instances = start(name, task=None), [{"prompt": "I loved it."}, {"prompt": "A dull, dull film"}]
    results = runtime.predict(instances)
    runtime.close()
    assert [result["label"] for result in results] == ["POSITIVE", "NEGATIVE"]
    assert runtime.describe()["batching"] == "packed"
    assert_scores(results, reference_scores(name, instances))
