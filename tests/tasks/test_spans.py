"""Entities are compared with transformers' pipeline, and answers with a search of every span."""

import random

import pytest
import torch
import transformers

from marula.archive.references.spans import answer_scores
from marula.errors import BadRequest, ModelError
from marula.messages import Request
from marula.tasks.token_classification.task import TaggingOptions
from tests import tiny, tiny_classifiers
from tests.tiny_encoders import lora, reader, short_texts, start, tagger

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEXTS = [*short_texts(4), "Zoë saw the 🐘 tree,twice", "", tiny.TEXT[:600]]


def assert_entities(results, folder, texts, how="first", model=None):
    tag = transformers.pipeline(
        "token-classification", model or str(folder), tokenizer=str(folder), device="cpu"
    )
    for text, result in zip(texts, results, strict=True):
        windows = {} if how == "none" else {"stride": 10}
        wanted = tag(text, aggregation_strategy=how, **windows) if text else []
        assert result["entities"] == as_served(wanted, text)


def as_served(entities, text):
    return [
        {
            "label": each["entity_group"] if "entity_group" in each else each["entity"],
            "text": text[each["start"] : each["end"]],
            "start": each["start"],
            "end": each["end"],
            "score": pytest.approx(each["score"], abs=1e-4),
        }
        for each in entities
    ]


@pytest.fixture(scope="module")
def tagging(tmp_path_factory):
    folder = tagger(tmp_path_factory.mktemp("tagger"))
    return folder, start(folder)


@pytest.mark.parametrize("how", ["first", "simple", "average", "max", "none"])
def test_entities_are_the_pipelines(tagging, how):
    (folder, runtime), texts = tagging, TEXTS[:-1] if how == "none" else TEXTS
    options = {"stride": 10} | ({} if how == "first" else {"aggregation_strategy": how})
    results = runtime.predict([{"prompt": text} | options for text in texts])
    assert runtime.task_name == "token-classification" and any(each["entities"] for each in results)
    assert_entities(results, folder, texts, how)


def test_a_tokenizer_without_word_pieces(tmp_path):
    runtime = start(tagger(tmp_path, "roberta", word_pieces=False))
    assert_entities(runtime.predict([{"prompt": text, "stride": 10} for text in TEXTS]), tmp_path, TEXTS)


@pytest.mark.parametrize(("model_type", "word_pieces"), [("bert", True), ("roberta", False)])
def test_any_logits_are_grouped_as_the_pipeline_groups_them(model_type, word_pieces, tmp_path):
    labels = ("O", "B-PER", "I-PER", "B-WORK-OF-ART", "I-WORK-OF-ART", "PER", "S-LOC", "NOUN")
    task = start(tagger(tmp_path, model_type, word_pieces, labels)).task
    tag = transformers.pipeline("token-classification", str(tmp_path), device="cpu")
    pieces = ["the", "tree", "fruit", "marula", "Zoë", "🐘", "木", ",", "?", "\n", "  ", *[" "] * 6]
    draw, generator = random.Random(0), torch.Generator().manual_seed(0)
    for how in ("first", "simple", "average", "max", "none") * 12:
        # The pipeline lists the tokens of one window only.
        count, stride = (8, None) if how == "none" else (70, draw.choice([0, 0, 3, 20]))
        text = "a" + "".join(draw.choices(pieces, k=draw.randint(0, count)))
        options = {"aggregation_strategy": how, "ignore_labels": draw.choice([["O"], [], ["O", "PER"]])}
        work = task.prepare(TaggingOptions(prompt=text, stride=stride, **options))
        logits = [2 * torch.randn(len(each), len(labels), generator=generator) for each in work.texts]
        # The last window is padded there.
        padded = iter(torch.nn.utils.rnn.pad_sequence(logits, batch_first=True))
        tag.model.forward = lambda rows=padded, **_: {"logits": next(rows)[None]}
        wanted = as_served(tag(text, stride=stride, **options), text)
        assert work.result(logits)["entities"] == wanted, (text, stride, options)


def test_a_long_text_lets_others_pass_and_can_be_dropped(tagging):
    runtime = tagging[1]
    runtime.submit(Request("long", [{"prompt": tiny.TEXT * 20}]))
    runtime.submit(Request("short", [{"prompt": "the tree"}]))
    assert [event.request_id for _ in range(3) for event in runtime.step()] == ["short"]
    runtime.abort("long")
    assert runtime.task.executor.step() == []
    with pytest.raises(BadRequest, match="stride: it may be at most half a window, which is 31 tokens"):
        runtime.predict([{"prompt": "a", "stride": 61}])


def test_an_adapter_brings_its_own_tags(tagging, tmp_path):
    folder, labels = tagging[0], dict(enumerate(("O", "B-TREE", "I-TREE")))
    auto_class = transformers.AutoModelForTokenClassification
    model = lora(folder, tmp_path, auto_class, "TOKEN_CLS", id2label=labels, label2id=None)
    model.config.save_pretrained(tmp_path)
    instances = [
        {"prompt": text, "adapter": name, "stride": 10} for text in TEXTS for name in ("base", "trees")
    ]
    results = start(folder, adapters={"trees": str(tmp_path)}).predict(instances)
    assert_entities(results[::2], folder, TEXTS)
    assert_entities(results[1::2], folder, TEXTS, model=model)


def assert_answers(runtime, model, folder):
    tokenizer, question = transformers.AutoTokenizer.from_pretrained(folder), "the tree?"
    contexts = [text for text in TEXTS if text]
    results = runtime.predict([{"question": question, "context": each, "stride": 10} for each in contexts])
    for context, result in zip(contexts, results, strict=True):
        scores = answer_scores(model, tokenizer, question, context, 64, 10)
        start_at, end = max(scores, key=scores.get)
        score = pytest.approx(scores[start_at, end], rel=1e-3)
        assert result == {"answer": context[start_at:end], "start": start_at, "end": end, "score": score}


@pytest.mark.parametrize(("model_type", "word_pieces"), [("distilbert", True), ("roberta", False)])
def test_the_answer_is_the_best_span_of_any_window(model_type, word_pieces, tmp_path):
    runtime = start(reader(tmp_path, model_type, word_pieces))
    assert (runtime.task_name, runtime.describe()["batching"]) == ("question-answering", "packed")
    assert_answers(runtime, transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path), tmp_path)
    for instance, message in (
        ({"context": "a"}, "question: give a text"),
        ({"prompt": "a", "context": " "}, "context: give a text"),
        ({"question": tiny.TEXT, "context": "a"}, r"question: it has \d+ tokens, and the limit is 32"),
    ):
        with pytest.raises(BadRequest, match=message):
            runtime.predict([instance])


def test_no_answer_is_given_where_the_model_points_at_its_first_token(tmp_path):
    folder = reader(tmp_path)
    model, tokenizer = (
        transformers.AutoModelForQuestionAnswering.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    instance = {"question": "the tree?", "context": "the fruit", "handle_impossible_answer": True}
    first = model.bert(**tokenizer("the tree?", "the fruit", return_tensors="pt")).last_hidden_state[0, 0]
    model.qa_outputs.weight.data[:] = 5 * first.detach()
    model.save_pretrained(folder)
    none, forced = start(folder).predict([instance, instance | {"handle_impossible_answer": False}])
    assert (none["answer"], none["end"]) == ("", 0) and none["score"] > 0.5 and forced["answer"]


def test_a_pretrained_base_answers_only_with_an_adapters_head(tmp_path):
    base = tiny_classifiers.classifier(tmp_path / "base", head=False)
    model = lora(base, tmp_path / "lora", transformers.AutoModelForQuestionAnswering, "QUESTION_ANS")
    assert_answers(start(base, adapter=str(tmp_path / "lora"), max_model_len=64), model, base)
    with pytest.raises(ModelError, match="no trained classification head"):
        start(base, task="question-answering")
