"""Against a faulty bucket, a fetch gives the right bytes or a clear error."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.auth.exceptions import DefaultCredentialsError
from google.oauth2.credentials import Credentials
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.errors import MarulaError, ModelError, StorageError, UsageError
from marula.storage import Fetcher, bucket, download
from tests.fake_gcs import FakeGcs, Fault
from tests.folders import contents, marula

URI = "gs://bucket/model"
WEIGHTS = f"{URI}/model.safetensors"
MIB = 1 << 20
MODEL = {
    "config.json": b"{}",
    "model.safetensors": random.Random(0).randbytes(4 * MIB + 17),
    "tokenizer.json": b'{"version": 1}',
    "additional_chat_templates/tool use é #1?.jinja": b"{{ tools }}",
    "merges.txt": b"",
}


@pytest.fixture(autouse=True)
def _model(gcs):
    for name, content in MODEL.items():
        gcs.put(f"{URI}/{name}", content)


def first_time(fault_at):
    """A hook that gives the weights' first download from each offset the fault for that offset."""
    seen = Counter()

    def hook(uri, start):
        seen[uri, start] += 1
        return fault_at(start) if uri == WEIGHTS and seen[uri, start] == 1 else None

    return hook


def test_a_paged_prefix_arrives_in_slices_and_a_second_start_downloads_nothing(gcs, fetcher):
    gcs.put(f"{URI}/", b"")
    gcs.put(URI, b"")
    gcs.put(f"{URI}/empty-folder/", b"")
    gcs.put(f"{URI}-v2/vocab.json", b"another model")
    gcs.put(f"{URI}/pytorch_model.bin", b"the same weights")
    gcs.put(f"{URI}/checkpoint-5/model.safetensors", b"old weights")
    folder = fetcher.model(URI)
    assert contents(folder) == MODEL
    assert sorted(start for uri, start in gcs.downloads if uri == WEIGHTS) == [n * MIB for n in range(5)]
    gcs.downloads.clear()
    gcs.put(f"{URI}/checkpoint-6/model.safetensors", b"training goes on")
    assert Fetcher(fetcher.cache_dir).model(f"{URI}/") == folder
    assert gcs.downloads == []


def test_a_changed_prefix_is_fetched_anew_and_the_copy_in_use_stays(gcs, fetcher):
    before = fetcher.model(URI)
    gcs.put(WEIGHTS, b"retrained")
    assert contents(fetcher.model(URI)) == MODEL | {"model.safetensors": b"retrained"}
    assert contents(before) == MODEL


def test_a_cached_file_that_was_cut_short_is_fetched_again(fetcher):
    os.truncate(fetcher.model(URI) / "model.safetensors", 5)
    assert contents(fetcher.model(URI)) == MODEL


def test_503s_are_retried_everywhere(gcs, fetcher):
    seen = Counter()

    def busy_at_first(exchange):
        seen[key := (exchange.path, exchange.headers["Range"])] += 1
        return 503 if seen[key] == 1 else None

    gcs.on_request = busy_at_first
    assert contents(fetcher.model(URI)) == MODEL


def test_a_cut_stream_goes_on_from_where_it_broke(gcs, fetcher):
    gcs.on_download = first_time(lambda start: Fault(cut_at=download.CHUNK) if start == MIB else None)
    assert contents(fetcher.model(URI)) == MODEL
    assert gcs.bytes_sent == sum(map(len, MODEL.values()))


def test_a_byte_flipped_after_a_resume_is_caught_and_mended(gcs, fetcher):
    gcs.on_download = first_time({0: Fault(cut_at=download.CHUNK), download.CHUNK: Fault(flip_at=7)}.get)
    assert contents(fetcher.model(URI)) == MODEL
    assert (WEIGHTS, download.CHUNK) in gcs.downloads


def test_lasting_damage_is_an_error_and_leaves_nothing(gcs, fetcher):
    gcs.on_download = lambda uri, start: Fault(flip_at=0) if uri == WEIGHTS else None
    with pytest.raises(StorageError, match=f"{WEIGHTS} failed its crc32c"):
        fetcher.model(URI)
    assert contents(fetcher.cache_dir) == {}


@settings(max_examples=12)
@given(st.lists(st.tuples(st.sampled_from(["cut_at", "flip_at"]), st.integers(0, MIB)), max_size=8))
def test_any_mix_of_faults_gives_the_right_bytes_or_an_error(gcs, tmp_path_factory, plan):
    faults = iter([Fault(**{kind: at}) for kind, at in plan])
    gcs.on_download = lambda uri, start: next(faults, None) if uri == WEIGHTS else None
    fetcher = Fetcher(tmp_path_factory.mktemp("cache"))
    try:
        assert contents(fetcher.model(URI)) == MODEL
    except StorageError as error:
        assert "crc32c" in str(error) and sum(kind == "flip_at" for kind, _ in plan) > 1


@pytest.mark.parametrize("versioning", [False, True])
def test_an_object_replaced_midway_is_never_mixed(fetcher, versioning):
    newer = random.Random(1).randbytes(len(MODEL["model.safetensors"]))
    with FakeGcs(versioning=versioning) as gcs:
        gcs.put(WEIGHTS, MODEL["model.safetensors"])
        gcs.on_download = first_time(lambda start: start == 3 * MIB and not gcs.put(WEIGHTS, newer))
        if versioning:
            assert contents(fetcher.model(URI)) == {"model.safetensors": MODEL["model.safetensors"]}
        else:
            with pytest.raises(StorageError, match=f"{WEIGHTS} was replaced"):
                fetcher.model(URI)
        assert contents(fetcher.model(URI)) == {"model.safetensors": newer}


@pytest.mark.parametrize("into_cache", [True, False])
def test_a_killed_fetch_publishes_nothing_and_the_next_one_resumes(
    gcs, fetcher, tmp_path, monkeypatch, into_cache
):
    killed = threading.Event()
    gcs.on_download = lambda uri, start: start == 2 * MIB and not killed.wait(120)
    monkeypatch.setenv("MARULA_CACHE_DIR", str(fetcher.cache_dir))
    script = f"from marula.storage import Fetcher; Fetcher().model({URI!r})"
    arguments = ["-c", script] if into_cache else ["-m", "marula", "fetch", URI, tmp_path / "out"]
    with subprocess.Popen([sys.executable, *arguments]) as process:
        # Every slice has its marker, but for the one that is held up.
        while process.poll() is None and len(list(tmp_path.rglob(".marula-download/*"))) < 8:
            killed.wait(0.02)
        process.kill()
    killed.set()
    assert process.returncode == -9
    assert not (tmp_path / "out").exists()
    assert not any(entry.complete for entry in fetcher.cache.entries())
    gcs.downloads.clear()
    if into_cache:
        assert contents(fetcher.model(URI)) == MODEL
    else:
        assert marula("fetch", URI, tmp_path / "out") == 0
        assert contents(tmp_path / "out") == MODEL
        assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert gcs.downloads == [(WEIGHTS, 2 * MIB)]


def test_workers_that_start_together_download_once(gcs, fetcher):
    with ThreadPoolExecutor(4) as pool:
        folders = set(pool.map(lambda _: Fetcher(fetcher.cache_dir).model(URI), range(4)))
    assert [contents(folder) for folder in folders] == [MODEL]
    assert gcs.bytes_sent == sum(map(len, MODEL.values()))


def test_gzipped_objects_arrive_unpacked_even_after_a_cut(gcs, fetcher):
    gcs.put(WEIGHTS, MODEL["model.safetensors"], gzipped=True)
    gcs.on_download = first_time(lambda start: Fault(cut_at=MIB))
    assert contents(fetcher.model(URI)) == MODEL
    assert fetcher.source(URI).read("model.safetensors", 5, 9) == MODEL["model.safetensors"][5:14]


def test_a_source_lists_and_reads_ranges_without_a_download(gcs, fetcher):
    source = fetcher.source(URI)
    assert source.files == {name: len(content) for name, content in MODEL.items()}
    assert source.read("model.safetensors", MIB, 8) == MODEL["model.safetensors"][MIB : MIB + 8]
    assert (source.read("config.json", 1, 99), source.read("config.json", 2, 1)) == (b"}", b"")
    assert gcs.bytes_sent == 9


def test_pins_give_the_packed_generations_and_need_no_bucket_once_cached(tmp_path):
    with FakeGcs(versioning=True) as gcs:
        gcs.put(WEIGHTS, b"packed")
        pinned = Fetcher(tmp_path, pins={URI: Fetcher(tmp_path).source(URI).generations})
        gcs.put(WEIGHTS, b"retrained")
        gcs.put(f"{URI}/generation_config.json", b"added later")
        assert contents(pinned.model(URI)) == {"model.safetensors": b"packed"}
        gcs.stop()
        assert contents(pinned.model(URI)) == {"model.safetensors": b"packed"}


def test_a_pinned_generation_that_is_gone_is_an_error(gcs, fetcher):
    pinned = Fetcher(fetcher.cache_dir, pins={URI: fetcher.source(URI).generations})
    gcs.put(WEIGHTS, b"retrained")
    with pytest.raises(StorageError, match=r"model\.safetensors in .* was replaced or deleted after"):
        pinned.model(URI)


def test_one_object_is_a_file_or_a_folder_that_holds_it(gcs, fetcher):
    uri = gcs.put("gs://bucket/my lora.safetensors", b"kohya")
    assert fetcher.file(uri).read_bytes() == b"kohya"
    assert contents(fetcher.model(uri)) == {"my lora.safetensors": b"kohya"}
    pinned = Fetcher(fetcher.cache_dir / "other", pins={uri: fetcher.source(uri).generations})
    assert contents(pinned.model(uri)) == {"my lora.safetensors": b"kohya"}
    with pytest.raises(StorageError, match="holds no object"):
        fetcher.file(URI)


@pytest.mark.parametrize(
    "name",
    ["../out.json", "a/../../out.json", "/out.json", "./a.json", "a\\..\\b.json", "config.json/a.json"],
)
def test_names_that_leave_the_folder_are_refused(gcs, fetcher, tmp_path, name):
    gcs.put(f"{URI}/{name}", b"{}")
    with pytest.raises(StorageError, match=f"{URI} holds"):
        fetcher.model(URI)
    assert marula("fetch", "--all", URI, tmp_path / "out") == 1
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("uri", "kind", "message"),
    [
        ("gs://bucket/mod", StorageError, "gs://bucket/mod holds no files; check the path"),
        ("gs://absent/model", StorageError, "bucket of gs://absent/model does not exist"),
        ("gs://private/model", StorageError, "(?s)gs://private/model was denied .403.*objectViewer"),
        ("gs://bucket", ModelError, "no model weights at its top level.*'model'"),
        ("gs://", UsageError, "names no bucket"),
        ("s3://bucket/model", UsageError, "no existing folder, Hub id"),
    ],
)
def test_a_wrong_uri_names_itself_and_the_remedy(gcs, fetcher, uri, kind, message):
    gcs.private.add("private")
    with pytest.raises(kind, match=message):
        fetcher.model(uri)
    assert gcs.downloads == []


@pytest.mark.parametrize("token", [None, "secret"])
def test_credentials_are_used_if_there_are_any(gcs, fetcher, monkeypatch, request, token):
    def default(**options):
        if token is None:
            raise DefaultCredentialsError("none were found")
        return Credentials(token), None

    monkeypatch.setattr("google.auth.default", default)
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", gcs.url)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    request.addfinalizer(bucket._connect.cache_clear)
    seen = set()
    gcs.on_request = lambda exchange: seen.add(exchange.headers["Authorization"])
    assert contents(fetcher.model(URI)) == MODEL
    assert seen == {token and f"Bearer {token}"}


def test_a_stranger_at_a_private_bucket_is_told_to_sign_in(gcs, fetcher):
    gcs.on_request = lambda exchange: 401
    with pytest.raises(StorageError, match=f"(?s){URI} was denied .401.*Sign in"):
        fetcher.model(URI)


def test_a_bucket_that_goes_away_is_an_error_and_progress_is_kept(gcs, fetcher, monkeypatch):
    monkeypatch.setenv("MARULA_RETRY_SECONDS", "1")
    gcs.on_download = lambda uri, start: Fault(status=503) if start == 4 * MIB else None
    with pytest.raises(StorageError, match=f"cannot reach {WEIGHTS} .HTTP 503"):
        fetcher.model(URI)
    assert [(entry.complete, entry.in_use, entry.size > MIB) for entry in fetcher.cache.entries()] == [
        (False, False, True)
    ]
    gcs.stop()
    with pytest.raises(StorageError, match=f"cannot reach {URI} .no connection"):
        fetcher.model(URI)


def test_too_little_disk_is_refused_before_any_download(gcs, fetcher, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=MIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(StorageError, match=rf"{URI} needs 4\.2 MB.*1\.0 MB free.*Free some space"):
        fetcher.model(URI)
    assert gcs.downloads == []


def test_a_disk_that_fills_midway_is_explained_and_emptied_again(fetcher, monkeypatch, tmp_path, capsys):
    def full(path, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("pathlib.Path.touch", full)
    with pytest.raises(MarulaError, match=f"filled up while storing {URI}"):
        fetcher.model(URI)
    assert marula("fetch", URI, tmp_path / "out") == 1
    assert f"filled up while storing {URI}" in capsys.readouterr().err
    assert contents(tmp_path) == {}


def test_fetch_says_which_weights_and_overwrites_only_with_force(gcs, tmp_path, capsys):
    gcs.put(f"{URI}/pytorch_model.bin", b"the same weights")
    out = tmp_path / "my modèle"
    assert marula("fetch", URI, out) == 0
    assert "with the weights model.safetensors and not pytorch_model.bin" in capsys.readouterr().out
    assert marula("fetch", URI, out, "--all") == 2
    assert contents(out) == MODEL
    assert marula("fetch", URI, out, "--all", "--force", "--json") == 0
    assert json.loads(capsys.readouterr().out)["skipped"] == []
    assert contents(out) == MODEL | {"pytorch_model.bin": b"the same weights"}
