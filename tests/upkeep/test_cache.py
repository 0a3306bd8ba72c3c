import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from marula.errors import UsageError
from marula.storage import Fetcher
from marula.storage.cache import disk_use
from marula.upkeep import eviction, hub_cache, sync
from marula.upkeep.eviction import Item, Kind
from tests.fake_gcs import FakeGcs
from tests.fake_hub import FakeHub
from tests.folders import contents, marula, write

KB = 1000


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("MARULA_CACHE_DIR", str(tmp_path / "marula"))
    with FakeHub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def run_sync(hub, tmp_path, monkeypatch):
    """Runs `cache sync` for the ids, on a disk of `disk` bytes."""

    def run(*uris, disk=10**9, flags=("--yes",)):
        usage = shutil.disk_usage("/")
        monkeypatch.setattr(
            shutil, "disk_usage", lambda path: usage._replace(free=disk - disk_use(hub.cache_dir))
        )
        listing = write(tmp_path, {"models.txt": "\n".join(uris).encode()}) / "models.txt"
        return marula("cache", "sync", listing, "--reserve", "0", *flags)

    return run


def model(name, size):
    return {"config.json": json.dumps(name).encode(), "model.safetensors": name.encode().ljust(size)}


def cache(hub, **sizes):
    """Publish org/NAME for each size, and download it as any other program would."""
    for name, size in sizes.items():
        hub.put(f"org/{name}", model(name, size))
    return [Path(snapshot_download(f"org/{name}")) for name in sizes]


def cached(hub):
    return sorted(repo.repo_id[4:] for repo in scan_cache_dir(hub.cache_dir).repos)


def test_sync_reports_downloads_one_set_and_then_changes_nothing(hub, run_sync, capsys):
    cache(hub, here=20 * KB, other=40 * KB)
    hub.put("org/new", model("new", 30 * KB) | {"pytorch_model.bin": bytes(90 * KB)})
    hub.put("org/new", model("new", 30 * KB) | {"config.json": b"12345678"}, "refs/pr/1")
    uris = ("org/here", "org/new", "org/new@refs/pr/1")
    assert run_sync(*uris, disk=500 * KB, flags=["--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [report[name] for name in ("required", "cached", "missing")] == [50_019, 20_006, 30_013]
    assert 40 * KB < report["other"] == 500 * KB - report["free"] - report["cached"] < 42 * KB
    before, hub.downloads = contents(hub.cache_dir), []
    assert run_sync(*uris) == 0
    assert (contents(hub.cache_dir), hub.downloads) == (before, [])
    hub.stop()
    offline = hf_hub_download("org/new", "config.json", revision="refs/pr/1", local_files_only=True)
    assert Path(offline).read_bytes() == b"12345678"
    assert contents(Fetcher().model("org/new")) == model("new", 30 * KB)


@pytest.mark.parametrize(
    ("disk", "flags", "staying"),
    [
        (810 * KB, [], "big listed medium new small"),
        # The download would fit, but not with its margin.
        (804 * KB, [], "listed medium new small"),
        (810 * KB, ["--reserve", "250kB"], "listed new small"),
        (10**9, ["--max-size", "700kB"], "listed medium new small"),
    ],
)
def test_the_largest_unlisted_go_and_only_until_the_list_fits(hub, run_sync, disk, flags, staying):
    cache(hub, listed=350 * KB, big=200 * KB, medium=100 * KB, small=50 * KB)
    hub.put("org/new", model("new", 100 * KB))
    assert run_sync("org/listed", "org/new", disk=disk, flags=["--yes", *flags]) == 0
    assert cached(hub) == staying.split()


@pytest.mark.parametrize(
    ("uri", "flags", "code", "message"),
    [
        ("org/huge", ["--yes"], 1, "does not fit"),
        ("org/new", ["--yes", "--max-size", "50kB"], 1, "does not fit"),
        ("org/typo", ["--yes"], 1, "org/typo"),
        ("org/new@v9", ["--yes"], 1, "no revision"),
        ("org/gated", ["--yes"], 1, "is gated"),
        ("not an id", ["--yes"], 2, "line 2"),
        ("org/new", ["--yes", "--max-size", "50"], 2, "no unit"),
        ("org/new", [], 2, "no terminal"),
        ("org/new", ["--yes", "--dry-run"], 0, ""),
    ],
)
def test_nothing_changes_unless_all_is_well(hub, run_sync, capsys, uri, flags, code, message):
    cache(hub, other=100 * KB)
    for name, size in {"new": 100 * KB, "huge": 200 * KB, "gated": 1}.items():
        hub.put(f"org/{name}", model(name, size))
    hub.gated["org/gated"] = "secret"
    before = contents(hub.cache_dir)
    assert run_sync("org/new", uri, disk=150 * KB, flags=flags) == code
    assert message in capsys.readouterr().err
    assert contents(hub.cache_dir) == before


def test_weights_that_a_new_revision_shares_outlive_the_old_one(hub, run_sync):
    files = model("a", 100 * KB)
    hub.put("org/a", files | {"old.bin": bytes(80 * KB)})
    old = Path(snapshot_download("org/a"))
    hub.put("org/a", files | {"vocab.txt": b"v" * 50 * KB})
    hub.downloads.clear()
    assert run_sync("org/a", disk=200 * KB) == 0
    assert not old.exists()
    assert hub.downloads == [("org/a", "vocab.txt")]
    assert contents(Fetcher().model("org/a")) == files | {"vocab.txt": b"v" * 50 * KB}


def test_a_listed_adapter_keeps_its_base(hub, run_sync):
    cache(hub, base=200 * KB, other=100 * KB)
    for name, base in {"lora": "org/base", "local": "/trained/here"}.items():
        config = json.dumps({"base_model_name_or_path": base}).encode()
        hub.put(f"org/{name}", {"adapter_config.json": config, "adapter_model.safetensors": b"weights"})
    assert run_sync("org/lora", "org/local", flags=["--yes", "--max-size", "250kB"]) == 0
    assert cached(hub) == ["base", "local", "lora"]


def test_a_fork_with_the_same_commit_is_told_apart(hub, run_sync):
    for name in "abcdef":
        hub.put(f"org/{name}", model("same", 100 * KB))
        snapshot_download(f"org/{name}")
    hub.downloads.clear()
    assert run_sync("org/a", "org/c", "org/f", flags=["--yes", "--max-size", "350kB"]) == 0
    assert (cached(hub), hub.downloads) == (["a", "c", "f"], [])


def test_unfinished_downloads_count_and_go_unless_a_download_holds_them(hub, run_sync):
    stale, busy = (path.parents[1] for path in cache(hub, stale=10 * KB, busy=10 * KB))
    for repo in (stale, busy):
        write(repo, {"blobs/abc.1234.incomplete": b"x" * 100 * KB})
    hub.put("org/new", model("new", 50 * KB))
    with FileLock(hub.cache_dir / ".locks" / busy.name / "abc.lock"):
        assert run_sync("org/new", flags=["--yes", "--max-size", "140kB"]) == 1
        assert run_sync("org/new", flags=["--yes", "--max-size", "200kB"]) == 0
    assert cached(hub) == ["busy", "new", "stale"]
    assert [path.parents[1] for path in hub.cache_dir.rglob("*.incomplete")] == [busy]


def test_a_blob_that_two_models_share_counts_once_and_goes_with_the_last(hub, capsys):
    blob = f"blobs/ab/ab{'0' * 62}"
    links = [(path / "model.safetensors").resolve() for path in cache(hub, a=1, b=1)]
    manifest = "".join(f"{link.relative_to(hub.cache_dir)}\n" for link in links).encode()
    write(
        hub.cache_dir,
        {blob: b"w" * 100 * KB, f"{blob}.refs": manifest, "blobs/.huggingface-shared-blobs": b"1\n"},
    )
    for link in links:
        link.unlink()
        link.symlink_to(f"../../{blob}")
    for name, frees in (("org/a", 3), ("org/b", 100_003)):
        assert (hub.cache_dir / blob).exists()
        assert marula("cache", "clean", name, "--yes", "--json") == 0
        assert json.loads(capsys.readouterr().out)["frees"] == frees
    assert not (hub.cache_dir / blob).exists()


def test_clean_all_spares_data_sets_strangers_and_files_outside(hub, tmp_path):
    data, damaged, linking, moved = cache(hub, data=10, damaged=10, linking=10, moved=10)
    data.parents[1].rename(hub.cache_dir / "datasets--org--data")
    write(hub.cache_dir, {"my notes/a.txt": b"mine"})
    (damaged / "config.json").resolve().unlink()
    (linking / "mine.safetensors").symlink_to(write(tmp_path, {"mine": b"mine"}) / "mine")
    moved.parents[1].symlink_to(moved.parents[1].rename(tmp_path / "other disk"))
    hub.put("org/linking", model("newer", 10))
    newer = Fetcher().model("org/linking")
    assert marula("cache", "clean", "--all", "--yes") == 0
    assert cached(hub) == ["data", "linking", "moved"]
    assert not (linking.exists() or damaged.parents[1].exists())
    assert (contents(newer), contents(moved)) == (model("newer", 10), model("moved", 10))
    assert (tmp_path / "mine").exists() and (hub.cache_dir / "my notes" / "a.txt").exists()


def test_what_another_process_uses_stays_until_it_ends(hub, run_sync, capsys):
    cache(hub, served=100 * KB, idle=10)
    fetcher = Fetcher()
    with FakeGcs() as gcs:
        for name in ("served", "idle"):
            gcs.put(f"gs://bucket/{name}/model.safetensors", b"weights")
        fetcher.release(fetcher.model("gs://bucket/idle"))
        fetcher.release(fetcher.cache.entry("archives", "key", "x.mar", lambda to: write(to, {"a": b"1"})))
        script = (
            "from marula.storage import Fetcher; "
            "print(*map(Fetcher().model, ['org/served', 'gs://bucket/served']), flush=True); input()"
        )
        with subprocess.Popen([sys.executable, "-c", script], stdin=-1, stdout=-1, text=True) as server:
            folders = server.stdout.readline().split()
            assert marula("cache", "list", "--json") == 0
            items = json.loads(capsys.readouterr().out)["items"]
            assert {item["name"].split("@")[0]: item["kept_because"] for item in items} == {
                **dict.fromkeys(["org/served", "gs://bucket/served"], "in use"),
                **dict.fromkeys(["org/idle", "gs://bucket/idle", "x.mar"]),
            }
            assert run_sync("org/idle", flags=["--yes", "--max-size", "50kB"]) == 1
            assert marula("cache", "clean", "--all", "--yes") == 0
            assert list(map(contents, folders)) == [
                model("served", 100 * KB),
                {"model.safetensors": b"weights"},
            ]
            assert (cached(hub), len(fetcher.cache.entries())) == (["served"], 1)
            server.kill()
    assert marula("cache", "clean", "--all", "--yes") == 0
    assert (cached(hub), contents(fetcher.cache_dir)) == ([], {})


def test_a_model_that_comes_into_use_after_the_plan_stays(hub):
    cache(hub, a=10)
    items = hub_cache.scan(hub.cache_dir)
    folder = Fetcher().model("org/a")
    assert hub_cache.remove(hub.cache_dir, items) == []
    Fetcher().release(folder)
    assert hub_cache.remove(hub.cache_dir, items) == items


@pytest.mark.parametrize(
    ("arguments", "code", "staying"),
    [
        ([], 0, "new old older"),
        (["org/old@main"], 0, "new older"),
        (["org/old", "org/ol"], 2, "new old older"),
        (["org/old@"], 2, "new old older"),
        (["--all", "--dry-run"], 0, "new old older"),
        (["--unused-days", "30"], 0, "new"),
        (["org/old", "org/new", "--unused-days", "30"], 0, "new older"),
        (["--max-size", "55kB"], 0, "new old"),
    ],
)
def test_clean_removes_only_what_is_asked_for(hub, arguments, code, staying):
    for when, folder in zip((1, 2), cache(hub, older=10 * KB, old=20 * KB, new=30 * KB), strict=False):
        for path in (*folder.iterdir(), folder):
            os.utime(path, (when, when))
    assert marula("cache", "clean", *arguments, "--yes") == code
    assert cached(hub) == staying.split()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    lines = ["gpt2", "", "# modèles", "  org/a@refs/pr/1\t# why", "gpt2@main\xa0", "Org/B.1@v1.0"]
    (tmp_path / "list").write_bytes(newline.join(lines).encode(encoding))
    assert sync.read_list(tmp_path / "list") == ["gpt2", "org/a@refs/pr/1", "Org/B.1@v1.0"]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        ("gpt2".encode("utf-16"), "not UTF-8"),
        (b"# none\n", "lists no models"),
        (b"a\n" * 600_000, "more than"),
    ],
    ids=["utf-16", "empty", "huge"],
)
def test_a_list_that_cannot_be_used_names_the_cause(tmp_path, raw, message):
    with pytest.raises(UsageError, match=message):
        sync.read_list(write(tmp_path, {"list": raw}) / "list")


@given(
    st.lists(st.integers(1, 100), min_size=8, max_size=8),
    st.lists(st.tuples(st.sets(st.integers(0, 7), min_size=1), st.sampled_from("--+LN")), max_size=8),
    st.integers(0, 300),
    st.integers(0, 150),
    st.none() | st.integers(0, 600),
)
def test_listed_and_protected_models_survive_and_a_second_plan_is_empty(sizes, roles, free, reserve, cap):
    """Each revision is unlisted (-), in use (+), listed (L), or listed and not yet there (N)."""
    everything = [
        (Item("", Kind.REVISION, Path(f"r/snapshots/{n}"), {Path(str(b)): sizes[b] for b in blobs}), role)
        for n, (blobs, role) in enumerate(roles)
    ]
    listed = [item for item, role in everything if role in "LN"]
    items = [
        replace(i, protection="in use" if role == "+" else None) for i, role in everything if role != "N"
    ]
    disk = eviction.total_size(items) + free

    def plan_for(items):
        present, used = {blob for item in items for blob in item.blobs}, eviction.total_size(items)
        wanted = [sync.Wanted(item.path, "main", item.blobs, item.blobs.keys() - present) for item in listed]
        return sync.plan(wanted, items, used, disk - used, reserve, cap)

    first = plan_for(items)
    assert all(not item.protection and item not in listed for item in first.evictions)
    if first.shortfall:
        least = eviction.total_size([item for item, role in everything if role != "-"])
        assert first.evictions == []
        assert least + 0.05 * first.missing + 1 + reserve > disk or least > cap
        return
    after = [item for item in items if item not in first.evictions and item not in listed] + listed
    assert eviction.total_size(after) <= min(disk - reserve, disk if cap is None else cap)
    second = plan_for(after)
    assert (second.evictions, second.missing, second.shortfall) == ([], 0, 0)


@pytest.mark.hub
def test_a_real_model_loads_offline_after_a_sync(tmp_path, monkeypatch):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    listing = write(tmp_path, {"list.txt": name.encode()}) / "list.txt"
    assert marula("cache", "sync", listing, "--cache-dir", tmp_path / "hub", "--reserve", "0") == 0
    assert 90e6 < disk_use(tmp_path / "hub") < 95e6
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    tokenizer, encoder = (
        each.from_pretrained(name, cache_dir=tmp_path / "hub") for each in (AutoTokenizer, AutoModel)
    )
    assert encoder(**tokenizer("marula", return_tensors="pt")).pooler_output.shape == (1, 384)
    assert marula("cache", "clean", name, "--cache-dir", tmp_path / "hub", "--yes") == 0
    assert disk_use(tmp_path / "hub") < 1000
