"""Adapters that requests name under a folder or a bucket prefix."""

import gc
import math
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from marula.adapters import root as root_module
from marula.adapters import version as version_module
from marula.errors import BadRequest, StorageError, UsageError
from marula.messages import Request
from marula.runtime import admission as admission_module
from tests.fake_gcs import FakeGcs


def note(runtime, adapter):
    return runtime.predict([{"prompt": "x", "adapter": adapter}])[0]["note"]


def asking(name, *adapters, steps=1):
    return Request(name, [{"prompt": name, "adapter": adapter, "steps": steps} for adapter in adapters])


@pytest.fixture
def root(tmp_path, save_adapter):
    for name in ("a", "b", "c", "équipe 1/d"):
        save_adapter(tmp_path / "root" / name, name)
    save_adapter(tmp_path / "root-private", "private")
    return tmp_path / "root"


@pytest.fixture
def gcs(root, monkeypatch):
    monkeypatch.setattr(root_module, "BUCKET_FRESH_SECONDS", 0)
    monkeypatch.setattr(root_module, "BUCKET_SETTLE_SECONDS", 0)
    monkeypatch.setenv("MARULA_RETRY_SECONDS", "1")
    with FakeGcs() as gcs:
        gcs.put_folder("gs://bucket", root.parent)
        yield gcs


def test_a_name_or_a_full_path_loads_once_and_again_when_replaced(start, root, save_adapter):
    runtime = start(adapter_root=str(root))
    assert [note(runtime, name) for name in ("a", "a/", f"{root}/a")] == ["a"] * 3
    assert runtime.task.loads == 1
    save_adapter(root / "a", "A")
    assert (note(runtime, "a"), note(runtime, "équipe 1/d")) == ("A", "équipe 1/d")
    assert runtime.stats()["adapters_loaded"] == 2
    shutil.rmtree(root / "a")
    with pytest.raises(BadRequest, match=r"instances\[0\].adapter: there is no adapter 'a'"):
        note(runtime, "a")


def test_the_last_good_version_outlives_a_damaged_one(start, root, save_adapter, caplog, monkeypatch):
    monkeypatch.setattr(root_module, "FOLDER_SETTLE_SECONDS", 0)
    runtime = start(adapter_root=str(root), max_loaded_adapters=1)
    assert note(runtime, "a") == "a"
    save_adapter(root / "a", "broken")
    assert [note(runtime, "a") for _ in range(3)] == ["a"] * 3
    assert runtime.stats()["adapter_load_failures_total"] == 1
    assert caplog.text.count("keeps its last good version: the adapter in a is broken") == 1
    save_adapter(root / "a", "A")
    assert note(runtime, "a") == "A"


def test_a_half_written_version_answers_only_when_whole_or_settled(start, root, monkeypatch):
    monkeypatch.setattr(root_module, "FOLDER_SETTLE_SECONDS", 1000)
    runtime, config = start(adapter_root=str(root)), root / "a/adapter_config.json"
    weights = root / "a/adapter_model.safetensors"
    assert note(runtime, "a") == "a"
    weights.write_text("new")
    assert note(runtime, "a") == "a"
    config.unlink()
    assert note(runtime, "a") == "a"
    config.write_text('{"peft_type": "LORA", "r": 4}')
    assert note(runtime, "a") == "new"
    weights.write_text("weights alone")
    assert note(runtime, "a") == "new"
    monkeypatch.setattr(version_module, "time", SimpleNamespace(monotonic=lambda: math.inf))
    assert note(runtime, "a") == "weights alone"
    assert (runtime.task.loads, runtime.stats()["adapter_load_failures_total"]) == (3, 0)


def test_files_that_change_while_they_load_are_read_again(start, root, save_adapter):
    runtime = start(adapter_root=str(root))

    class ReplacedOnce(dict):
        def __setitem__(self, name, note):
            super().__setitem__(name, note)
            if note == "a":
                save_adapter(root / "a", "second")

    runtime.task.notes = ReplacedOnce()
    assert note(runtime, "a") == "second"
    assert list(runtime.task.notes.values()) == ["second"]


def test_a_bucket_keeps_the_last_good_version_too(start, gcs, monkeypatch):
    runtime, weights = start(adapter_root="gs://bucket/root"), "gs://bucket/root/a/adapter_model.safetensors"
    assert note(runtime, "a") == "a"
    gcs.put(weights, b"broken")
    assert [note(runtime, "a") for _ in range(3)] == ["a"] * 3
    assert (len(gcs.downloads), runtime.stats()["adapter_load_failures_total"]) == (4, 1)
    monkeypatch.setattr(root_module, "BUCKET_SETTLE_SECONDS", 1000)
    gcs.put(weights, b"A")
    assert note(runtime, "a") == "a"
    gcs.put("gs://bucket/root/a/adapter_config.json", b'{"peft_type": "LORA", "r": 4}')
    assert note(runtime, "a") == "A"


def test_a_running_job_keeps_the_version_that_it_began_with(start, root, save_adapter, finish):
    runtime = start(adapter_root=str(root))
    runtime.submit(asking("old", "a", steps=10**9))
    while not runtime.task.jobs:
        runtime.step()
    save_adapter(root / "a", "A")
    assert note(runtime, "a") == "A"
    runtime.task.jobs = dict.fromkeys(runtime.task.jobs, 1)
    assert [event.result["note"] for event in finish(runtime)] == ["a"]


def test_nothing_outside_the_root_is_loaded(start, root, save_adapter):
    private = root.with_name("root-private")
    (root / "way-out").symlink_to(private)
    (root / "parent").symlink_to(root.parent)
    (root / "loop").symlink_to(root / "loop")
    (root / "latest").symlink_to(root / "b")
    weights = Path(save_adapter(root / "linked", "")) / "adapter_model.safetensors"
    weights.unlink()
    weights.symlink_to(private / weights.name)
    runtime = start(adapter_root=str(root))
    for name in (
        *(
            "../root-private",
            "a/../../root-private",
            str(private),
            f"{root}/../root-private",
            "gs://bucket/a",
        ),
        *(
            "way-out",
            "parent/root-private",
            "linked",
            "loop",
            ".",
            str(root),
            "a\0",
            "a\nb",
            "a" * 5000,
            "a" * 300,
        ),
    ):
        with pytest.raises(BadRequest, match="adapter root"):
            note(runtime, name)
    assert runtime.task.loads == 0
    assert note(runtime, "latest") == "b"


def test_the_root_must_exist(start, tmp_path):
    with pytest.raises(UsageError, match="adapter root"):
        start(adapter_root=str(tmp_path / "absent"))


def test_the_least_recently_used_goes_and_a_broken_one_evicts_none(start, root, save_adapter):
    runtime = start(adapter_root=str(root), max_loaded_adapters=2)
    save_adapter(root / "bad", "broken")
    assert [note(runtime, name) for name in "abac"] == list("abac")
    with pytest.raises(BadRequest, match="the adapter in bad is broken"):
        note(runtime, "bad")
    assert sorted(runtime.task.notes.values()) == ["a", "c"]


def test_a_busy_adapter_keeps_no_other_out(start, root, finish):
    runtime = start(adapter_root=str(root), max_loaded_adapters=1)
    runtime.submit(asking("first", "a", steps=2))
    runtime.submit(asking("busy", *"a" * 20_000, steps=3))
    while not runtime.task.jobs:
        runtime.step()
    runtime.submit(asking("other", "b"))
    while "other" not in [event.request_id for event in runtime.step()]:
        assert len(runtime.task.notes) == 1
    assert runtime.stats()["waiting"] > 0
    runtime.abort("busy")
    assert note(runtime, "a") == "a"


def test_any_mix_of_adapters_finishes_within_the_bound(start, root):
    runtime = start(adapter_root=str(root), max_loaded_adapters=2)

    @given(st.lists(st.tuples(st.text("abc", min_size=1, max_size=5), st.integers(1, 3)), max_size=4))
    def check(plan):
        notes = {}
        for number, (names, steps) in enumerate(plan):
            runtime.submit(asking(str(number), *names, steps=steps))
        while runtime.busy:
            notes |= {(int(event.request_id), event.index): event.result["note"] for event in runtime.step()}
            assert len(runtime.task.notes) <= 2
        assert notes == {(n, i): name for n, (names, _) in enumerate(plan) for i, name in enumerate(names)}

    check()


def test_instances_that_are_slow_to_read_start_between_steps(start, root, finish, monkeypatch):
    runtime = start(adapter_root=str(root))
    monkeypatch.setattr(admission_module, "_ROUND_SECONDS", -1)
    runtime.submit(asking("many", *"aaaa"))
    while not (first := runtime.step()):
        pass
    assert [[event.index for event in events] for events in (first, finish(runtime))] == [[0], [1, 2, 3]]


def test_a_bucket_is_fetched_once_for_each_version_and_fills_no_disk(start, gcs, request):
    runtime = start(adapter_root="gs://bucket/root", max_loaded_adapters=1)
    gc.disable()
    request.addfinalizer(gc.enable)
    assert [note(runtime, name) for name in ("a", "gs://bucket/root/a/")] == ["a", "a"]
    assert len(gcs.downloads) == 2
    gcs.put("gs://bucket/root/a/adapter_model.safetensors", b"A")
    assert [note(runtime, name) for name in "abcc"] == list("Abcc")
    assert [entry.origin for entry in runtime.settings.fetcher().cache.entries()] == ["gs://bucket/root/c"]


def test_a_bucket_gives_only_adapters_under_the_prefix(start, gcs):
    gcs.put("gs://bucket/root/model/config.json", b"{}")
    gcs.put("gs://bucket/root/model/model.safetensors", b"large")
    runtime = start(adapter_root="gs://bucket/root/")
    for name in ("gs://bucket/root-private", "../root-private", "gs://other/root/a", "absent", "model"):
        with pytest.raises(BadRequest):
            note(runtime, name)
    assert gcs.downloads == []


def test_a_slow_download_stalls_no_other_request(start, gcs, finish):
    runtime, may_go_on = start(adapter_root="gs://bucket/root"), threading.Event()
    gcs.on_download = lambda uri, start: may_go_on.wait(60) and None
    runtime.submit(asking("slow", "a"))
    assert runtime.step() == []
    assert note(runtime, None) is None
    assert runtime.stats()["waiting"] == 1
    may_go_on.set()
    assert [event.result["note"] for event in finish(runtime)] == ["a"]


def test_a_loaded_adapter_outlives_its_bucket(start, gcs):
    runtime = start(adapter_root="gs://bucket/root")
    assert note(runtime, "a") == "a"
    gcs.on_request = lambda exchange: 503
    assert note(runtime, "a") == "a"
    with pytest.raises(StorageError, match="'b' cannot be fetched"):
        note(runtime, "b")
