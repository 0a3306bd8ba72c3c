import json
import random
import socket

import pytest
from gcp_storage_emulator.server import create_server

from marula.errors import StorageError, UsageError
from marula.storage import push as pushing
from marula.storage.push import push
from tests.folders import contents, marula, write

URI = "gs://bucket/model"
FILES = {
    "config.json": b"{}",
    "model.safetensors": random.Random(0).randbytes(9_000_000),
    "checkpoint-1/optimizer.pt": b"state",
    ".hidden/nötes 1.txt": b"",
}


@pytest.fixture
def folder(tmp_path, gcs, monkeypatch):
    monkeypatch.setattr(pushing, "CHUNK", 4 << 20)
    gcs.buckets.add("bucket")
    return write(tmp_path / "my model", FILES)


def stored(gcs):
    return {uri.removeprefix(f"{URI}/"): each.content for uri, each in gcs.objects.items()}


def test_everything_is_copied_with_the_weights_last_and_only_once(gcs, folder, capsys):
    faults = iter([None, 503, None, 503])
    gcs.on_request = lambda exchange: next(faults, None) if exchange.command == "PUT" else None
    assert marula("push", folder, URI) == 0
    assert stored(gcs) == FILES
    assert gcs.uploads[-1] == f"{URI}/model.safetensors"
    capsys.readouterr()
    assert marula("push", folder, f"{URI}/", "--json") == 0
    assert json.loads(capsys.readouterr().out)["unchanged"] == sorted(FILES)
    assert len(gcs.uploads) == len(FILES)


def test_other_content_is_replaced_only_with_force(gcs, folder):
    gcs.put(f"{URI}/config.json", b"[]")
    with pytest.raises(UsageError, match=r"model/config\.json.*--force"):
        push(folder, URI)
    assert gcs.uploads == []
    push(folder, URI, force=True)
    assert stored(gcs) == FILES


def test_a_rival_upload_is_not_overwritten(gcs, folder):
    def rival(exchange):
        if exchange.command == "POST":
            gcs.put(f"{URI}/config.json", b"rival")

    gcs.on_request = rival
    with pytest.raises(StorageError, match="something else wrote"):
        push(folder / "config.json", f"{URI}/")
    assert stored(gcs) == {"config.json": b"rival"}


def test_old_weights_that_would_hide_the_new_ones_stop_the_push(gcs, folder):
    gcs.put(f"{URI}/model.safetensors", b"old")
    (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    with pytest.raises(UsageError, match=r"model\.safetensors, which would be loaded in place"):
        push(folder, URI, force=True)
    assert gcs.uploads == []


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("gs://bucket", "config.json"),
        ("gs://bucket/a/", "a/config.json"),
        ("gs://bucket/a/b.json", "a/b.json"),
    ],
)
def test_a_file_goes_to_a_name_or_into_a_prefix(gcs, folder, uri, expected):
    assert [push(folder / "config.json", uri).uri] == list(gcs.objects) == [f"gs://bucket/{expected}"]


def test_a_denied_push_names_the_role(gcs, folder):
    gcs.private.add("bucket")
    with pytest.raises(StorageError, match=r"roles/storage\.objectUser"):
        push(folder, URI)


def test_a_round_trip_through_an_independent_emulator(folder, fetcher, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    emulator = create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket")
    emulator.start()
    try:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
        assert marula("push", folder, URI) == 0
        assert marula("fetch", "--all", URI, tmp_path / "all") == 0
        model = fetcher.model(URI)
        assert fetcher.source(URI).read("model.safetensors", 5, 4) == FILES["model.safetensors"][5:9]
    finally:
        emulator.stop()
    assert contents(tmp_path / "all") == FILES
    assert contents(model) == {name: FILES[name] for name in ("config.json", "model.safetensors")}
