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
ALL = ("--include", "*")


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
    assert marula("push", folder, URI, *ALL) == 0
    assert stored(gcs) == FILES
    assert gcs.uploads[-1] == f"{URI}/model.safetensors"
    capsys.readouterr()
    assert marula("push", folder, f"{URI}/", "--json", *ALL) == 0
    assert json.loads(capsys.readouterr().out)["unchanged"] == sorted(FILES)
    assert len(gcs.uploads) == len(FILES)


def test_other_content_is_replaced_only_with_force(gcs, folder):
    gcs.put(f"{URI}/config.json", b"[]")
    with pytest.raises(UsageError, match=r"model/config\.json.*--force"):
        push(folder, URI)
    assert gcs.uploads == []
    push(folder, URI, force=True, include=["*"])
    assert stored(gcs) == FILES


def test_a_rival_upload_is_not_overwritten(gcs, folder):
    def rival(exchange):
        if exchange.command == "POST":
            gcs.put(f"{URI}/config.json", b"rival")

    gcs.on_request = rival
    with pytest.raises(StorageError, match="something else wrote"):
        push(folder / "config.json", f"{URI}/")
    assert stored(gcs) == {"config.json": b"rival"}


def sharded(count, fill=0):
    names = [f"model-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]
    index = json.dumps({"weight_map": {name: name for name in names}}).encode()
    return {"config.json": b"{}", "model.safetensors.index.json": index} | dict.fromkeys(names, bytes([fill]))


@pytest.mark.parametrize("weights", [{"model.safetensors": b"old", "pytorch_model.bin": b"old"}, sharded(3)])
def test_a_forced_push_leaves_nothing_of_the_old_model_to_be_read(gcs, tmp_path, fetcher, weights):
    templates = {"chat_template.jinja": b"old", "additional_chat_templates/tools.jinja": b"old"}
    theirs = {"notes.txt": b"mine", "v1/config.json": b"{}", "v1/model.safetensors": b"another model"}
    for name, content in (weights | templates | theirs).items():
        gcs.put(f"{URI}/{name}", content)
    new = write(tmp_path / "new", sharded(2))
    with pytest.raises(UsageError, match="--force"):
        push(new, URI)
    assert gcs.uploads == []
    push(new, URI, force=True)
    assert stored(gcs) in (sharded(2) | theirs, sharded(2) | theirs | {"pytorch_model.bin": b"old"})
    assert fetcher.source(URI).files.keys() - theirs.keys() == sharded(2).keys()


def test_a_replacement_that_broke_off_is_refused_until_it_is_finished(gcs, tmp_path, fetcher):
    gcs.buckets.add("bucket")
    push(write(tmp_path / "old", sharded(2)), URI)
    new = write(tmp_path / "new", sharded(2, fill=1))
    gcs.on_request = lambda exchange: 403 if b'00002-of-00002.safetensors"' in exchange.body else None
    with pytest.raises(StorageError, match="denied"):
        push(new, URI, force=True)
    with pytest.raises(StorageError, match="has not finished"):
        fetcher.model(URI)
    gcs.on_request = lambda exchange: None
    push(new, URI, force=True)
    assert contents(fetcher.model(URI)) == stored(gcs) == sharded(2, fill=1)


def test_an_adapter_never_replaces_or_joins_a_whole_model(gcs, folder, tmp_path):
    push(folder, URI)
    before = stored(gcs)
    adapter = write(tmp_path / "lora", {"adapter_config.json": b"{}", "adapter_model.safetensors": b"lora"})
    with pytest.raises(UsageError, match=r"model\.safetensors, which would be loaded with"):
        push(adapter, URI, force=True)
    assert stored(gcs) == before


def test_a_first_push_that_broke_off_is_not_fetched(gcs, tmp_path, capsys):
    for name, content in list(sharded(17).items())[:-2]:
        gcs.put(f"{URI}/{name}", content)
    assert marula("fetch", URI, tmp_path / "out") == 1
    assert "lacks model-00016-of-00017.safetensors" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_config_that_arrived_before_its_weights_is_not_fetched(gcs, tmp_path):
    gcs.put(f"{URI}/adapter_config.json", b"{}")
    assert marula("fetch", URI, tmp_path / "out") == 1
    assert marula("fetch", f"{URI}/adapter_config.json", tmp_path / "out") == 0


def test_a_bucket_with_a_customer_managed_key(gcs, folder, fetcher):
    gcs.customer_keyed.add("bucket")
    push(folder, URI)
    assert push(folder, URI).uploaded == []
    assert contents(fetcher.model(URI)) == stored(gcs)


def test_a_requester_pays_bucket(gcs, folder, fetcher, monkeypatch):
    gcs.requester_pays.add("bucket")
    with pytest.raises(StorageError, match="set MARULA_BILLING_PROJECT"):
        fetcher.model(URI)
    monkeypatch.setenv("MARULA_BILLING_PROJECT", "mine")
    push(folder, URI)
    assert contents(fetcher.model(URI)) == stored(gcs)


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
        assert marula("push", folder, URI, *ALL) == 0
        assert marula("fetch", "--all", URI, tmp_path / "all") == 0
        model = fetcher.model(URI)
        assert fetcher.source(URI).read("model.safetensors", 5, 4) == FILES["model.safetensors"][5:9]
    finally:
        emulator.stop()
    assert contents(tmp_path / "all") == FILES
    assert contents(model) == {name: FILES[name] for name in ("config.json", "model.safetensors")}
