"""`marula eval` gives the figures of transformers and PEFT."""

import csv
import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from marula.errors import UsageError
from marula.offline.evaluation.examples import Examples, ExpectedAnswer, Labelled
from marula.offline.evaluation.labels import _expected_names
from marula.offline.evaluation.scores import Scores
from marula.offline.evaluation.text import AnswerEncoder
from marula.settings import Settings
from tests import tiny, tiny_classifiers
from tests.folders import marula

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
TURNS = [
    {"role": role, "content": words}
    for role, words in zip(
        ["user", "assistant"] * 2, ["Who eats it?", "Elephants", "And?", "goats"], strict=True
    )
]
ROWS = [{"messages": TURNS}, {"Prompt": "The marula", "completion": " tree grows"}, {"text": "People press"}]
# The same, as what comes before each answer and the answer.
FIRST = "<s>user\nWho eats it?</s>\n<s>assistant\n"
SPLIT = [
    (FIRST, "Elephants</s>"),
    (f"{FIRST}Elephants</s>\n<s>user\nAnd?</s>\n<s>assistant\n", "goats</s>"),
    ("<s>The marula", " tree grows</s>"),
    ("<s>", "People press</s>"),
]


def write(path, rows):
    path.write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    return path


def checkpoints(run, adapters):
    for step, adapter in adapters.items():
        (shutil.copytree(adapter, run / f"checkpoint-{step}") / "trainer_state.json").write_text("{}")
    return run


@pytest.fixture
def evaluate(capsys, monkeypatch):
    monkeypatch.setattr("marula.cli.eval.configure_logging", lambda settings: None)

    def run(*arguments):
        capsys.readouterr()
        code, printed = marula("eval", *arguments), capsys.readouterr()
        if "--json" not in arguments:
            return code, printed.out + printed.err
        assert printed.out, printed.err
        return code, json.loads(printed.out)

    return run


@pytest.fixture(scope="module")
def run(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("eval")
    base = shutil.copytree(tiny_llama, root / "model")
    (base / "chat_template.jinja").write_text(TEMPLATE)
    adapters = {step: tiny.lora(base, root / str(step), seed=step) for step in (20, 100, 120)}
    checkpoints(root / "run", adapters)
    (root / "run/checkpoint-120/adapter_model.safetensors").write_bytes(b"cut")
    return root / "run"


@torch.inference_mode()
def loss(base, adapter, split=SPLIT):
    model, tokenizer, losses = tiny.reference_model(base, adapter), tiny.tokenizer(), []
    for prompt, answer in split:
        before, ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, prompt + answer))
        labels = torch.tensor([[-100] * len(before) + ids[len(before) :]])
        losses += [float(model(input_ids=torch.tensor([ids]), labels=labels).loss)] * (len(ids) - len(before))
    return sum(losses) / len(losses)


def test_complete_checkpoints_and_their_base_are_ranked_by_pefts_loss(run, tmp_path, evaluate):
    code, report = evaluate(run, "--data", write(tmp_path / "rows.jsonl", ROWS), "--json")
    adapters = {"base": None} | {name: run / name for name in ("checkpoint-20", "checkpoint-100")}
    expected = {name: loss(run.with_name("model"), adapter) for name, adapter in adapters.items()}
    assert {each["name"]: each["loss"] for each in report["candidates"]} == pytest.approx(expected, abs=1e-3)
    assert [each["name"] for each in report["candidates"]] == sorted(expected, key=expected.get)
    assert (code, report["best"]) == (0, min(expected, key=expected.get))


def test_a_checkpoint_that_diverged_is_left_out(run, tmp_path, evaluate):
    steps = {step: run.with_name("20") for step in (20, 40)}
    weights = checkpoints(tmp_path / "run", steps) / "checkpoint-40/adapter_model.safetensors"
    save_file({name: each * torch.nan for name, each in load_file(weights).items()}, weights)
    data = ("--data", write(tmp_path / "rows.jsonl", ROWS))
    code, report = evaluate(tmp_path / "run", *data, "--json")
    assert (code, {each["name"] for each in report["candidates"]}) == (0, {"base", "checkpoint-20"})
    code, printed = evaluate(tmp_path / "run", *data, "--baseline", weights.parent)
    assert (code, "NaN" in printed) == (1, True)


def test_an_archive_is_scored_on_a_table_of_chats(run, tmp_path, evaluate):
    adapter = run / "checkpoint-20"
    assert marula("pack", adapter, "-o", tmp_path / "tuned.mar") == 0
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Messages", "Tools"], [json.dumps(TURNS), ""]])
    data = ("--data", tmp_path / "rows.csv", "--json")
    code, report = evaluate(tmp_path / "tuned.mar", "--baseline", adapter, *data)
    (found,) = report["candidates"]
    assert (code, found["name"], report["pack"], report["passed"]) == (0, "tuned.mar", None, True)
    assert found["loss"] == pytest.approx(loss(run.with_name("model"), adapter, SPLIT[:2]), abs=1e-3)


def test_long_answers_are_scored_across_steps(run, tmp_path, evaluate):
    texts = ["é" * count + "." for count in (5, 90, 120, 200, 31)]
    rows = [{"prompt": prompt, "completion": text} for prompt, text in zip(texts[::-1], texts, strict=True)]
    rows[3]["prompt"] = rows[1]["prompt"] = "a."
    data = ("--data", write(tmp_path / "rows.jsonl", rows), "--precision", "float32", "--json")
    (found,) = evaluate(run.with_name("model"), *data)[1]["candidates"]
    split = [("<s>" + row["prompt"], row["completion"] + "</s>") for row in rows]
    assert found["loss"] == pytest.approx(loss(run.with_name("model"), None, split), abs=1e-4)


def test_only_the_answer_is_scored_where_a_template_moves_the_system_turn():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}<s>{% if loop.last and m.role == 'user' %}{{ messages[0].content }}"
        "{% endif %}{{ m.content }}</s>{% endfor %}"
    )
    answer = ExpectedAnswer(1, [{"role": "system", "content": "Be brief."}, TURNS[0]], TURNS[1])
    tokens, start = AnswerEncoder(tokenizer).encode(answer)
    assert tokenizer.decode(tokens[start:]) == "Elephants</s>"


@pytest.mark.parametrize(("labels", "expected"), [("012", "123"), ("123", "123"), ([0, 1, 2], "123")])
def test_labels_that_are_digits_are_all_names_or_all_indices(labels, expected):
    assert _expected_names([Labelled(1, {}, each) for each in labels], list("123")) == list(expected)


def test_exact_match_the_gate_and_the_report(run, tmp_path, evaluate):
    good, prompts = run / "checkpoint-20", ["The <b>tree", "A long", "its oil"]
    base = shutil.copytree(run.with_name("model"), tmp_path / "base")
    # Answers end after a few letters, so that they can be spelled out in the data.
    letters = {token for text, token in tiny.tokenizer().vocab.items() if text.isascii() and text.isalpha()}
    config = {"eos_token_id": 2, "suppress_tokens": sorted(set(range(3, tiny.VOCABULARY)) - letters)}
    (base / "generation_config.json").write_text(
        json.dumps(config | {"exponential_decay_length_penalty": [2, 9.0]})
    )
    texts = tiny.reference_texts(base, prompts, 16, good)
    rows = [{"prompt": prompt, "completion": text} for prompt, text in zip(prompts, texts, strict=True)]
    data = ("--data", write(tmp_path / "rows.jsonl", rows), "--base", base)

    code, report = evaluate(run, *data, "--baseline", good, "--json")
    matches = {each["name"]: each["exact_match"] for each in report["candidates"]}
    of_base = sum(map(str.__eq__, texts, tiny.reference_texts(base, prompts, 16))) / 3
    assert (code, matches["checkpoint-20"], matches["base"]) == (0, 1, of_base)
    assert report["pack"].startswith(f"marula pack {base}")

    best, *_, worst = (each["model"] for each in report["candidates"])
    alone = shutil.copytree(base, tmp_path / "alone")
    tiny.reference_model(base, worst).merge_and_unload().save_pretrained(alone)
    code, printed = evaluate(alone, *data, "--baseline", best, "--report", tmp_path / "page.html")
    assert (code, "worse than" in printed, "marula pack" in printed) == (1, True, False)
    assert "<td>The &lt;b&gt;tree</td>" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "a"}, "`messages`"),
        ({"messages": TURNS[:1]}, "no assistant"),
        ({"text": "é" * 400}, "512"),
        ({"messages": [{"role": "user", "content": [7]}, TURNS[1]]}, "messages.0.content"),
        ({"messages": TURNS, "tools": "[{"}, "`tools` is text"),
    ],
)
def test_a_bad_row_is_named(row, cause, run, tmp_path, evaluate):
    code, printed = evaluate(run.with_name("model"), "--data", write(tmp_path / "rows.jsonl", [ROWS[2], row]))
    assert (code, "line 3 of" in printed, cause in printed) == (2, True, True)


def test_an_empty_column_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("text,prompt,completion,label\n,Hi,,1\n")
    examples = Examples(str(tmp_path / "rows.csv"), Settings().fetcher())
    for read in (examples.answers, examples.labelled):
        with pytest.raises(UsageError, match="is empty"):
            read()


@pytest.mark.parametrize("outputs", [3, 1])
def test_classifiers_on_a_base_without_a_head(outputs, tmp_path, evaluate):
    base, texts = tiny_classifiers.classifier(tmp_path / "base", head=False), tiny.prompts(9)
    tiny_classifiers.classifier_lora(
        base, tmp_path / "lora", 0, num_labels=outputs, modules_to_save=["pooler"]
    )
    auto_class = type("Sized", (), {})
    auto_class.from_pretrained = lambda folder, **options: AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=outputs, **options
    )
    model, tokenizer = (
        tiny.reference_model(base, tmp_path / "lora", auto_class),
        AutoTokenizer.from_pretrained(base),
    )
    logits = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in texts]).detach()
    labels = torch.arange(9) % 3
    (tmp_path / "rows.csv").write_text(
        "Text;Label\n" + "".join(f"{t};{int(n)}\n" for t, n in zip(texts, labels, strict=True))
    )
    _, report = evaluate(
        checkpoints(tmp_path / "run", {5: tmp_path / "lora"}), "--data", tmp_path / "rows.csv", "--json"
    )
    (found,) = report["candidates"]
    if outputs == 3:
        long = ("--data", write(tmp_path / "long.jsonl", [{"text": "a b " * 900, "label": 0}]))
        code, printed = evaluate(tmp_path / "run", *long)
        assert (code, "truncate" in printed, evaluate(tmp_path / "run", *long, "--truncate")[0]) == (
            2,
            True,
            0,
        )
    if outputs == 1:
        assert found["mse"] == pytest.approx(float((logits[:, 0] - labels).square().mean()), rel=1e-3)
        return
    given = logits.argmax(1)
    f1 = [2 * ((given == n) & (labels == n)).sum() / ((given == n).sum() + 3) for n in range(3)]
    expected = (float((given == labels).float().mean()), float(sum(f1) / 3))
    assert (found["accuracy"], found["macro_f1"]) == pytest.approx(expected)


def test_the_interval_is_paired_and_covers_the_truth():
    draw, covered = random.Random(0), 0
    for _ in range(400):
        counts = [draw.randint(5, 15) for _ in range(30)]
        hard = [draw.uniform(0, 9) for _ in counts]
        first, second = (
            Scores(
                "loss",
                [n * draw.gauss(h + more, 0.1) for n, h in zip(counts, hard, strict=True)],
                counts,
                {},
                [],
            )
            for more in (0.2, 0)
        )
        low, high = first.interval_against(second)
        assert low > 0
        covered += low < 0.2 < high
    assert 0.92 < covered / 400 < 0.98
