import fcntl
import itertools
import json
import shutil
from contextlib import closing

import pytest

from marula.offline import feeding
from marula.offline.output import Output
from marula.offline.rows import Row
from marula.runtime import Runtime
from marula.settings import Settings
from tests import tiny, tiny_classifiers
from tests.fake_gcs import FakeGcs
from tests.folders import marula

PROMPTS = ["The marula tree", "grows in", "the woodlands", "of Africa", "and its fruit", "is sweet"]
GREEDY = ("-p", "max_tokens=5", "-p", "temperature=0", "--max-batch", 2)


def lines_of(content):
    return [json.loads(line) for line in content.splitlines()]


@pytest.fixture(autouse=True)
def _logging_as_it_is(monkeypatch):
    """The command would point the process's logging at one test's captured stream."""
    monkeypatch.setattr("marula.logs.configure_logging", lambda settings: None)


@pytest.fixture
def batch(tmp_path, tiny_llama):
    """Runs it on a file of this name and text, and returns the exit code and the output."""

    def run(name, text, *options, model=tiny_llama):
        (tmp_path / name).write_text(text, encoding="utf-8")
        out = tmp_path / "out.jsonl"
        return marula("batch", model, tmp_path / name, "-o", out, *options), out.exists() and out.read_bytes()

    return run


def test_each_row_gets_the_models_answer_or_its_own_error(batch, tiny_llama, tiny_adapters, capsys):
    rows = [
        {"id": 1, "prompt": PROMPTS[0], "max_tokens": 12, "logprobs": 2},
        PROMPTS[1],
        {"id": 3, "prompt": "Hi", "top_p": 7},
        {"id": 4, "Prompt": PROMPTS[2], "adapter": "one", "seed": None, "note": "\ud83d"},
        {"id": 5, "prompt": "long " * 5000},
    ]
    text = "\n".join(map(json.dumps, rows)) + "\n{broken\n"
    code, out = batch("in.jsonl", text, *GREEDY, "--adapter", f"one={tiny_adapters['one']}")

    lines = lines_of(out)
    assert (code, [line["instance"] for line in lines]) == (1, [*rows, "{broken"])
    assert [lines[index]["prediction"]["text"] for index in (0, 1, 3)] == [
        *tiny.reference_texts(tiny_llama, PROMPTS[:1], 12),
        *tiny.reference_texts(tiny_llama, PROMPTS[1:2], 5),
        *tiny.reference_texts(tiny_llama, PROMPTS[2:3], 5, tiny_adapters["one"]),
    ]
    assert [line["error"]["line"] for line in lines if "prediction" not in line] == [3, 5, 6]
    assert [len(each["top"]) for each in lines[0]["prediction"]["logprobs"]] == [2] * 12
    report = capsys.readouterr().out
    assert "no options: 'id', 'note'\n3 failed. The first is line 3: top_p: " in report


def test_a_spreadsheets_cells_are_read_by_their_options_type(batch, tiny_llama):
    text = '\ufeffID;Question;Max Tokens;Stop\r\n7;[1];3;\r\n;;;\r\n8;42;;"[""never""]"\r\n'
    code, out = batch("in.csv", text, *GREEDY, "--prompt-column", "question", "--chat")
    first, second = lines_of(out)
    assert (code, first["instance"]) == (0, {"ID": "7", "Question": "[1]", "Max Tokens": "3", "Stop": ""})
    assert [first["prediction"]["text"]] == tiny.reference_texts(tiny_llama, ["[user] [1]\n[assistant] "], 3)
    assert [second["prediction"]["text"]] == tiny.reference_texts(tiny_llama, ["[user] 42\n[assistant] "], 5)


def test_hooks_get_each_row(batch, tiny_llama, tmp_path):
    (tmp_path / "hooks.py").write_text(
        "def preprocess(row): return row['ticket']\n"
        "def postprocess(prediction, row): return [row.pop('id'), prediction['text']]\n"
    )
    rows = [{"id": 1, "ticket": PROMPTS[0]}, {"id": 2}, {"ticket": "Hi"}]
    code, out = batch("in.jsonl", "\n".join(map(json.dumps, rows)), *GREEDY, "--hooks", tmp_path / "hooks.py")
    first, *others = lines_of(out)
    assert first == {
        "instance": rows[0],
        "prediction": [1, *tiny.reference_texts(tiny_llama, PROMPTS[:1], 5)],
    }
    assert (code, [line["error"]["code"] for line in others]) == (1, [500, 500])


def test_an_archive_of_a_classifier_from_bucket_to_bucket(tmp_path, capsys):
    folder = tiny_classifiers.classifier(tmp_path / "classifier")
    assert marula("pack", folder, "-o", tmp_path / "a.mar") == 0
    with FakeGcs() as gcs:
        source = gcs.put("gs://data/in.txt", "\r\n\r\n".join(PROMPTS).encode())
        command = ("batch", tmp_path / "a.mar", source, "-o", "gs://data/out.jsonl")
        assert (marula(*command), marula(*command)) == (0, 2)
    with closing(Runtime(Settings(model=str(folder)))) as runtime:
        expected = runtime.predict([{"prompt": prompt} for prompt in PROMPTS])
    for line, alone in zip(lines_of(gcs.objects["gs://data/out.jsonl"].content), expected, strict=True):
        assert line["prediction"]["scores"] == pytest.approx(alone["scores"], abs=1e-5)


def test_it_resumes_only_its_own_work(batch, tiny_llama, tmp_path, monkeypatch, capsys):
    text, write = "\n".join(json.dumps(each) for each in [5, *PROMPTS]), Output.write
    model, out = shutil.copytree(tiny_llama, tmp_path / "model"), tmp_path / "out.jsonl"

    def die_at_the_fourth(output, answers):
        write(output, answers)
        if output.rows > 2:
            with out.open("ab") as file:
                file.write(b'{"instance": "of Af')
            raise SystemExit(137)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", die_at_the_fourth)
        code, broken = batch("in.jsonl", text, *GREEDY)
    assert code == 137 and (tmp_path / "out.jsonl.unfinished").exists()

    assert batch("in.jsonl", text + '\n"more"', *GREEDY) == (2, broken)
    assert batch("in.jsonl", text, *GREEDY, "-p", "seed=1") == (2, broken)
    weights = (model / "model.safetensors").read_bytes()
    (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    assert batch("in.jsonl", text, *GREEDY, model=model) == (2, broken)
    refusals = capsys.readouterr().err
    assert all(f"a different {what}," in refusals for what in ("input", "set of options", "model"))
    with out.open("rb") as rival:
        fcntl.flock(rival, fcntl.LOCK_EX)
        assert batch("in.jsonl", text, *GREEDY) == (2, broken)

    code, whole = batch("in.jsonl", text, *GREEDY, "--json")
    assert json.loads(capsys.readouterr().out)["resumed"] == broken.count(b"\n")
    texts = [line["prediction"]["text"] for line in lines_of(whole)[1:]]
    assert (code, texts) == (1, tiny.reference_texts(tiny_llama, PROMPTS, 5))
    assert not (tmp_path / "out.jsonl.unfinished").exists()
    assert batch("in.jsonl", text, *GREEDY) == (1, whole)
    assert len(lines_of(batch("in.txt", "Hi", *GREEDY, "--force")[1])) == 1


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("in.txt", "\n", (), "holds no rows"),
        ("in.txt", "Hi", ("-p", "max_token=5"), "max_token: unknown field"),
        ("in.txt", "Hi", ("--gpu", "l4"), "add --project and --region"),
        ("in.csv", "text\nHi", (), "--prompt-column"),
        ("out.jsonl", '"Hi"', ("--force",), "would replace"),
    ],
)
def test_a_mistake_is_refused_and_writes_nothing(batch, capsys, name, text, options, cause):
    assert batch(name, text, *options) == (2, name == "out.jsonl" and text.encode())
    assert cause in capsys.readouterr().err


@pytest.fixture(scope="module")
def runtime(tiny_llama):
    with closing(Runtime(Settings(model=str(tiny_llama), max_batch=4))) as runtime:
        yield runtime


def test_the_batch_stays_full_and_reading_stays_close_ahead(runtime, monkeypatch):
    monkeypatch.setattr(feeding, "_UNWRITTEN", 16)
    step, running, numbers = runtime.task.step, [], itertools.count(1)
    monkeypatch.setattr(runtime.task, "step", lambda: (running.append(runtime._admission.running), step())[1])
    lengths = {1: 200}
    rows = (
        Row(line, {"prompt": "Hi", "max_tokens": lengths.get(line, 2), "ignore_eos": True})
        for line in numbers
    )
    first = next(feeding.answers_of(runtime, rows, lambda row: row.value))
    assert [row.line for row, _ in first] == list(range(1, 65))
    assert next(numbers) == 65
    assert running[:20] == [4] * 20


def test_a_row_that_breaks_a_step_fails_alone(runtime, monkeypatch):
    add, step, added = runtime.task.add, runtime.task.step, []

    def breaking():
        if "2" in added:
            added.clear()
            raise RuntimeError("out of memory")
        return step()

    monkeypatch.setattr(runtime.task, "add", lambda job: (added.append(job.request_id), add(job))[1])
    monkeypatch.setattr(runtime.task, "step", breaking)
    rows = (Row(line, {"prompt": "Hi", "max_tokens": 2}) for line in range(1, 12))
    answers = itertools.chain(*feeding.answers_of(runtime, rows, lambda row: row.value))
    assert [(row.line, type(each) is dict) for row, each in answers] == [(n, n != 2) for n in range(1, 12)]
