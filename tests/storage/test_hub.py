import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, snapshot_download
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter

from marula.errors import ModelError, StorageError, UsageError
from marula.storage import Fetcher, hub_errors
from marula.storage.hub_progress import relay
from tests.folders import contents, marula

REPO = "org/name"
MODEL = {"config.json": b"{}", "model.safetensors": b"0123456789", "sub folder/tokenizer.json": b"[]"}


@pytest.fixture
def commit(hub, monkeypatch):
    monkeypatch.setattr(hub_errors, "PAUSES", (0, 0))
    return hub.put(REPO, MODEL | {"pytorch_model.bin": b"copy", "onnx/model.onnx": b"copy"})


@pytest.mark.parametrize("sizes", [True, False])
def test_a_source_is_pinned_and_reads_ranges(hub, commit, fetcher, sizes):
    hub.sizes = sizes
    source = fetcher.source(REPO)
    assert source.files == {name: len(content) for name, content in MODEL.items()}
    assert source.pinned_uri == f"{REPO}@{commit}"
    hub.put(REPO, {"model.safetensors": b"retrained"})
    assert [source.read("model.safetensors", *at) for at in [(2, 3), (8,), (10, 1)]] == [b"234", b"89", b""]
    assert not hub.cache_dir.exists()


def test_a_cached_branch_costs_one_request_and_a_cached_commit_none(hub, commit, fetcher):
    folder = fetcher.model(REPO)
    assert contents(folder) == MODEL
    hub.requests.clear()
    assert fetcher.model(f"{REPO}@{commit}") == folder
    assert hub.requests == []
    assert fetcher.model(REPO) == folder
    assert len(hub.requests) == 1


@pytest.mark.parametrize("revision", ["main", "v1.0", "refs/pr/1"])
def test_a_moved_revision_is_followed(hub, commit, fetcher, revision):
    fetcher.model(REPO)
    hub.put(REPO, MODEL | {"config.json": b'{"new": 1}'}, revision)
    assert contents(fetcher.model(f"{REPO}@{revision}"))["config.json"] == b'{"new": 1}'
    assert hub.downloads.count((REPO, "model.safetensors")) == 1


@pytest.mark.parametrize("fault", ["gone", "503", "offline"])
@pytest.mark.parametrize("by_marula", [True, False])
def test_a_cached_model_works_without_the_hub(hub, commit, fetcher, monkeypatch, fault, by_marula):
    folder = fetcher.model(REPO) if by_marula else snapshot_download(REPO)
    hub.on_request = lambda exchange: 503
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    if fault == "gone":
        hub.stop()
    assert str(fetcher.model(REPO)) == str(folder)
    with pytest.raises(StorageError, match="org/other"):
        fetcher.model("org/other")


def test_a_busy_hub_is_asked_again(hub, commit, fetcher):
    hub.on_request = lambda exchange: (
        exchange.command == "GET" and hub.requests.count(exchange.route) < 3 and 503
    )
    assert contents(fetcher.model(REPO)) == MODEL


def test_half_a_download_is_not_served_offline_and_the_copy_before_it_is(hub, commit, fetcher):
    before = fetcher.model(REPO)
    newer = hub.put(REPO, MODEL | {"generation_config.json": b"{ }"})
    hub.on_request = lambda exchange: 400 if "generation_config" in exchange.route else None
    with pytest.raises(StorageError, match="answered 400"):
        fetcher.model(REPO)
    hub.stop()
    with pytest.raises(StorageError, match="cannot get"):
        fetcher.model(f"{REPO}@{newer}")
    assert fetcher.model(REPO) == before


def test_a_cached_file_that_was_cut_short_is_fetched_again(commit, fetcher):
    os.truncate(fetcher.model(REPO) / "model.safetensors", 3)
    assert contents(fetcher.model(REPO)) == MODEL


def test_private_and_gated_models_need_the_token(hub, commit, fetcher):
    hub.private[REPO] = "secret"
    with pytest.raises(StorageError, match="set HF_TOKEN if the model is private"):
        fetcher.model(REPO)
    hub.gated, hub.private = hub.private, {}
    with pytest.raises(StorageError, match="is gated"):
        fetcher.model(REPO)
    assert contents(Fetcher(hf_token="secret").model(REPO)) == MODEL


@pytest.mark.parametrize(
    ("uri", "kind", "message"),
    [
        (f"{REPO}@v9", StorageError, "no revision 'v9'"),
        (f"{REPO}@../../x", UsageError, "no existing folder, Hub id"),
        ("./missing", UsageError, "no existing folder"),
        ("", UsageError, "no existing folder"),
        ("org/gguf", ModelError, "GGUF format"),
        ("org/escapes", StorageError, "no path inside the folder"),
    ],
)
def test_a_wrong_id_names_the_cause(hub, commit, fetcher, uri, kind, message):
    hub.put("org/gguf", {"model.gguf": b"x"})
    hub.put("org/escapes", MODEL | {"../../config.json": b"{}"})
    with pytest.raises(kind, match=message):
        fetcher.model(uri)
    assert hub.downloads == []


@pytest.mark.parametrize("cached", [True, False])
def test_fetch_writes_plain_files(hub, commit, fetcher, tmp_path, cached):
    if cached:
        fetcher.model(REPO)
        hub.stop()
    assert marula("fetch", REPO, tmp_path / "out") == 0
    assert contents(tmp_path / "out") == MODEL
    assert not any(path.is_symlink() or path.name == ".cache" for path in (tmp_path / "out").rglob("*"))


def test_fetch_takes_the_token_from_marulas_own_variable(hub, commit, tmp_path, monkeypatch):
    hub.private[REPO] = "secret"
    monkeypatch.setenv("MARULA_HF_TOKEN", "secret")
    assert marula("fetch", REPO, tmp_path / "out") == 0
    assert contents(tmp_path / "out") == MODEL


def test_a_folder_needs_no_client_library(tmp_path):
    script = (
        f"import sys; from marula.storage import Fetcher; Fetcher().source({str(tmp_path)!r}); "
        "print(*{'google', 'huggingface_hub', 'requests', 'rich', 'torch'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() in ([], ["google"])


def test_a_xet_download_counts_each_byte_once():
    counted = []
    bar = relay(counted.append, threading.Event())
    with XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bar) as xet:
        for done in (40, 100):
            report = {
                "total_bytes": 100,
                "total_bytes_completed": done,
                "total_transfer_bytes_completed": done,
            }
            rates = dict.fromkeys(("total_bytes_completion_rate", "total_transfer_bytes_completion_rate"), 1)
            xet.update_progress(SimpleNamespace(**report, **rates))
    assert sum(counted) == 100
