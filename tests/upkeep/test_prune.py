import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.storage import Fetcher
from marula.upkeep.checkpoints import SAMPLES, STEPS, Checkpoint, survey
from marula.upkeep.prune import Action, apply, plan
from tests.folders import contents, marula, safetensors, write

STATE = {"optimizer.pt": b"adam" * 9, "scheduler.pt": b"rate", "rng_state_0.pth": b"rng", "scaler.pt": b"2"}
MODEL = {"config.json": b"{}", "model.safetensors": safetensors(), "trainer_state.json": b"{}"}
WHOLE = MODEL | STATE
DEEPSPEED = {
    "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt": b"weights",
    "global_step1/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt": b"adam",
    "latest": b"global_step1",
}
INDEX = json.dumps({"weight_map": {n: f"model-0000{n}-of-00002.safetensors" for n in "12"}}).encode()


def pickled(tensor=b"1234"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("archive/data/0"), tensor)
    return buffer.getvalue()


def without(files, *names):
    return {name: content for name, content in files.items() if name not in names}


def run_of(folder, numbers):
    for number in numbers:
        write(folder / f"checkpoint-{number}", WHOLE)
    return folder


def left(run):
    return {int(path.name.split("-")[1]): contents(path) for path in run.glob("checkpoint-*")}


def prune(folder, *flags):
    assert marula("prune", folder, "--yes", *flags) == 0


FLAWED = {
    "weights cut short": WHOLE | {"model.safetensors": safetensors()[:-1]},
    "pickle cut short": without(WHOLE, "model.safetensors") | {"pytorch_model.bin": pickled()[:-4]},
    "shard missing": without(WHOLE, "model.safetensors")
    | {"model.safetensors.index.json": INDEX, "model-00001-of-00002.safetensors": safetensors()},
    "index missing": without(WHOLE, "model.safetensors")
    | {"model-00001-of-00002.safetensors": safetensors()},
    "no trainer state": without(WHOLE, "trainer_state.json"),
    "trainer state cut short": WHOLE | {"trainer_state.json": b'{"global_'},
    "optimizer cut short": WHOLE | {"optimizer.pt": pickled()[:-4]},
    "temporary file": WHOLE | {".tmpA1b2C3": b"x"},
    "weights only in the state": without(WHOLE, "model.safetensors") | DEEPSPEED | {"ema.pt": pickled()},
    "ZeRO-3 placeholders": WHOLE | DEEPSPEED | {"model.safetensors": safetensors(0)},
    "pickled placeholders": without(WHOLE, "model.safetensors")
    | DEEPSPEED
    | {"adapter_model.bin": pickled(b"")},
}


@pytest.mark.parametrize("flaw", FLAWED)
def test_an_incomplete_checkpoint_is_left_alone_and_does_not_count(tmp_path, flaw):
    run_of(tmp_path, [10, 20, 30, 40, 50])
    for number in (25, 60):
        write(tmp_path / f"checkpoint-{number}", FLAWED[flaw])
    prune(tmp_path, "--keep-every", 1000)
    assert left(tmp_path) == {10: MODEL, 25: FLAWED[flaw], 30: MODEL, 40: WHOLE, 50: WHOLE, 60: FLAWED[flaw]}


def test_without_keep_every_only_state_goes(tmp_path):
    write(tmp_path / "checkpoint-8", WHOLE | DEEPSPEED | {"optimizer_0/__0_0.distcp": b"1"})
    run_of(tmp_path, [90, 200, 1000])
    prune(tmp_path)
    assert left(tmp_path) == {8: MODEL, 90: MODEL, 200: WHOLE, 1000: WHOLE}
    assert sorted(os.listdir(tmp_path / "checkpoint-8")) == sorted(MODEL)


def test_after_a_restart_the_newest_by_step_and_by_time_both_stay(tmp_path):
    for day, number in enumerate([4500, 5000, 5500, 100, 200, 300]):
        for path in write(tmp_path / f"checkpoint-{number}", WHOLE).iterdir():
            os.utime(path, (day * 86400, day * 86400))
    for _ in range(2):
        prune(tmp_path)
        assert left(tmp_path) == {100: MODEL, 4500: MODEL} | dict.fromkeys([200, 300, 5000, 5500], WHOLE)


@pytest.mark.parametrize("home", ["lora", "dpo/checkpoint-5", "sft/checkpoint-50/lora"])
@pytest.mark.parametrize("base", ["{}/sft/checkpoint-20", "./sft/checkpoint-20/", "/moved/sft/checkpoint-20"])
def test_the_base_of_an_adapter_stays(tmp_path, home, base):
    runs = [run_of(tmp_path / name, [10, 20, 30, 40, 50]) for name in ("sft", "other")]
    config = json.dumps({"base_model_name_or_path": base.format(tmp_path)})
    write(tmp_path / home, {"adapter_config.json": config.encode()})
    prune(tmp_path, "--keep-every", 1000)
    assert [20 in left(run) for run in runs] == [True, False]


def test_runs_of_samples_keep_one_for_each_million(tmp_path):
    model, state = {"hf/model.safetensors": safetensors()}, {"full/rank 0/training_state_0.pt": b"state"}
    for run in ("a", "deep/ér b"):
        for thousands in (100, 500, 900, 1200, 1700, 2100, 2200, 2300, 2400, 2500):
            write(tmp_path / run / f"samples_{thousands}000", model | state)
    prune(tmp_path)
    expected = dict.fromkeys((100, 900, 2100, 2300), model) | dict.fromkeys((2400, 2500), model | state)
    for run in ("a", "deep/ér b"):
        assert {int(path.name[8:-3]): contents(path) for path in (tmp_path / run).iterdir()} == expected


def test_the_last_state_stays_while_the_newest_have_none(tmp_path):
    run_of(tmp_path, [1, 2])
    write(tmp_path / "checkpoint-3", MODEL)
    prune(tmp_path, "--keep-last", 1)
    assert left(tmp_path) == {1: MODEL, 2: WHOLE, 3: MODEL}


@pytest.mark.parametrize(
    ("where", "state"),
    [
        ("checkpoint-6", {"best_model_checkpoint": "/on/another/machine/checkpoint-2"}),
        ("checkpoint-5", {"best_model_checkpoint": "C:\\runs\\a\\checkpoint-2\\"}),
        ("checkpoint-6", {"best_global_step": 2}),
        (".", {"best_model_checkpoint": "out/checkpoint-2"}),
        ("../resumed/checkpoint-9", {"best_model_checkpoint": "out/run/checkpoint-2"}),
    ],
)
def test_the_best_checkpoint_stays_whole(tmp_path, where, state):
    run = run_of(tmp_path / "run", range(1, 7))
    run_of(tmp_path / "resumed", [9])
    write(run / where, {"trainer_state.json": json.dumps(state).encode("utf-8-sig")})
    prune(tmp_path, "--keep-every", 1000)
    assert sorted(left(run)) == [1, 2, 4, 5, 6]
    assert left(run)[2] == WHOLE


def test_links_protect_what_they_point_to_and_are_never_followed(tmp_path):
    run, outside = run_of(tmp_path / "run", range(1, 10)), run_of(tmp_path / "outside", range(1, 6))
    before = contents(outside)
    (run / "best").symlink_to("checkpoint-2")
    (run / ".export").mkdir()
    (run / ".export" / "model.safetensors").symlink_to(run / "checkpoint-3" / "model.safetensors")
    (run / "checkpoint-5" / "tokenizer.json").symlink_to("../checkpoint-4/config.json")
    (run / "checkpoint-6" / "global_step6").symlink_to(outside / "checkpoint-1")
    (run / "checkpoint-0").symlink_to(outside / "checkpoint-2")
    (run / "elsewhere").symlink_to(outside)
    (run / "loop").symlink_to("loop")
    for _ in range(2):
        prune(run, "--keep-every", 1000)
        assert [left(run)[number] for number in (2, 3, 4)] == [WHOLE] * 3
        assert os.listdir(run / "checkpoint-6") == ["global_step6"]
        assert contents(outside) == before


def test_what_is_not_recognised_stays_even_inside_a_checkpoint(tmp_path):
    mine = {"notes.txt": b"good", "merged/model.safetensors": safetensors(), "merged/config.json": b"{}"}
    write(run_of(tmp_path, range(1, 6)) / "checkpoint-2", mine)
    others = {
        f"{folder}/{name}": WHOLE[name]
        for folder in ("checkpoint_1", "old-checkpoint-1", ".")
        for name in WHOLE
    }
    write(tmp_path, others)
    for _ in range(2):
        prune(tmp_path, "--keep-every", 1000)
        assert left(tmp_path)[2] == mine
        assert all((tmp_path / name).exists() for name in others)


@pytest.mark.skipif(sys.platform != "linux", reason="needs the modes of open files")
def test_a_checkpoint_that_is_open_for_writing_or_being_served_stays(tmp_path):
    run_of(tmp_path, range(1, 7))
    served = Fetcher().model(str(tmp_path / "checkpoint-3"))
    with (tmp_path / "checkpoint-2" / "optimizer.pt").open("ab"):
        prune(tmp_path, "--keep-every", 1000)
    assert (left(tmp_path)[2], left(tmp_path)[3]) == (WHOLE, WHOLE)
    Fetcher().release(served)
    prune(tmp_path, "--keep-every", 1000)
    assert sorted(left(tmp_path)) == [1, 4, 5, 6]


def test_a_plan_that_went_out_of_date_deletes_less_not_more(tmp_path):
    steps = plan(survey(run_of(tmp_path, range(1, 7))).checkpoints, 2, 1000)
    (tmp_path / "best").symlink_to("checkpoint-2")
    apply(run_of(tmp_path, [7]), steps, 2, 1000)
    assert left(tmp_path) == {1: MODEL, 2: WHOLE, 4: WHOLE, 5: WHOLE, 6: WHOLE, 7: WHOLE}


@pytest.mark.parametrize("deletions", range(1, 18, 3))
def test_a_killed_prune_leaves_no_half_checkpoint_and_the_next_one_finishes(tmp_path, monkeypatch, deletions):
    run_of(tmp_path, range(1, 7))
    unlink, allowed = os.unlink, iter(range(deletions))

    def dying(*arguments, **options):
        if next(allowed, None) is None:
            sys.exit(137)
        unlink(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", dying)
        assert marula("prune", tmp_path, "--yes", "--keep-every", 1000) == 137
    for files in left(tmp_path).values():
        assert files == WHOLE or ("optimizer.pt" not in files and files.items() >= MODEL.items())
    prune(tmp_path, "--keep-every", 1000)
    assert left(tmp_path) == {1: MODEL, 4: MODEL, 5: WHOLE, 6: WHOLE}
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize(
    ("flags", "typed", "code", "deletes"),
    [
        ([], None, 2, False),
        (["--dry-run", "--yes"], None, 0, False),
        (["--keep-last", "0", "--yes"], None, 2, False),
        ([], "\n", 1, False),
        ([], "y\n", 0, True),
    ],
)
def test_nothing_is_deleted_without_consent(tmp_path, monkeypatch, flags, typed, code, deletes):
    monkeypatch.setattr(sys, "stdin", io.StringIO(typed or "y\n"))
    sys.stdin.isatty = lambda: typed is not None
    assert marula("prune", run_of(tmp_path, [1, 2, 3]), *flags) == code
    assert left(tmp_path)[1] == (MODEL if deletes else WHOLE)


def test_the_plan_has_sizes_and_neither_command_imports_torch(tmp_path):
    script = (
        "import atexit, sys, marula.cli.cache; from marula.cli import main; "
        "atexit.register(lambda: 'torch' in sys.modules and print('torch')); main()"
    )
    arguments = ["prune", run_of(tmp_path, [1, 2, 3]), "--json", "--dry-run"]
    report = json.loads(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    assert [each["action"] for each in report["checkpoints"]] == ["remove state", "keep", "keep"]
    assert report["frees"] == sum(map(len, STATE.values()))


@given(st.sets(st.integers(0, 200), min_size=1), st.integers(1, 60), st.integers(1, 3))
def test_the_plan_keeps_what_a_search_of_all_multiples_keeps(numbers, every, keep_last):
    checkpoints = [Checkpoint(Path(f"run/{n}"), STEPS, n, {"weights": 1}, {"state": 1}) for n in numbers]
    older, last = sorted(numbers)[:-keep_last], sorted(numbers)[-keep_last:]
    nearest = {min(older, key=lambda n: abs(n - m)) for m in range(0, 500, every) if older}
    expected = dict.fromkeys(older, Action.REMOVE) | dict.fromkeys(nearest, Action.STRIP)
    actions = {step.checkpoint.number: step.action for step in plan(checkpoints, keep_last, every)}
    assert actions == expected | dict.fromkeys(last, Action.KEEP)


@settings(max_examples=25)
@given(
    st.dictionaries(st.integers(0, 40), st.sampled_from(["plain", "plain", "linked", "flawed", "noted"])),
    st.sampled_from([STEPS, SAMPLES]),
    st.integers(1, 3),
    st.none() | st.integers(1, 30),
)
def test_protected_checkpoints_survive_and_a_second_run_changes_nothing(
    tmp_path, roles, kind, keep_last, every
):
    shutil.rmtree(run := write(tmp_path / "run", {"x": b""}))
    run.mkdir()
    files = WHOLE if kind == STEPS else {"model.safetensors": safetensors(), "training_state.pt": b"state"}
    extras = {"flawed": {"model.safetensors": b"cut"}, "noted": {"notes.txt": b"mine"}}
    for number, role in roles.items():
        write(run / f"{kind}{number}", files | extras.get(role, {}))
        if role == "linked":
            (run / f"link-{number}").symlink_to(f"{kind}{number}")
    newest = sorted(number for number, role in roles.items() if role != "flawed")[-keep_last:]
    apply(run, plan(survey(run).checkpoints, keep_last, every), keep_last, every)
    for number, role in roles.items():
        protected = files if role in ("linked", "flawed") or number in newest else {}
        assert contents(run / f"{kind}{number}").items() >= (protected | extras.get(role, {})).items()
    found = survey(run)
    assert not found.trash and not any(step.files for step in plan(found.checkpoints, keep_last, every))


def test_a_real_run_resumes_to_the_same_weights_and_each_kept_checkpoint_loads(tmp_path, tiny_llama):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(3, 131).reshape(16, 8)]
    schedule = {"max_steps": 8, "save_steps": 1, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    # The loss falls, so calling the highest one best makes that an early checkpoint.
    best = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }

    def train(resume):
        options = TrainingArguments(
            tmp_path, use_cpu=True, disable_tqdm=True, report_to=[], **schedule, **best
        )
        model, tokenizer = (
            auto.from_pretrained(tiny_llama) for auto in (AutoModelForCausalLM, AutoTokenizer)
        )
        trainer = Trainer(model, options, train_dataset=rows, eval_dataset=rows, processing_class=tokenizer)
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    first = train(None)
    # As if training had been stopped after seven steps.
    shutil.rmtree(tmp_path / "checkpoint-8")
    prune(tmp_path, "--keep-every", 3)
    resumable = {number for number, files in left(tmp_path).items() if "optimizer.pt" in files}
    assert resumable == {first.state.best_global_step, 6, 7}
    assert set(left(tmp_path)) == resumable | {1, 3, 5}
    for number in left(tmp_path):
        AutoTokenizer.from_pretrained(folder := tmp_path / f"checkpoint-{number}")
        _, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
        assert not any(loading.values())
    torch.testing.assert_close(train(True).model.state_dict(), first.model.state_dict())
