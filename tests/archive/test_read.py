import contextlib
import hashlib
import json
import stat
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marula.archive import read
from marula.archive.integrity import check_serving_files
from marula.archive.layout import is_archive
from marula.archive.manifest import parse_manifest, read_manifest
from marula.archive.read import Mar, archive_settings, open_archive
from marula.errors import MarulaError, ModelError
from marula.storage import Fetcher
from tests.archive.support import altered, entries, manifest_of, stub_model, zipped
from tests.folders import contents, marula

# Archive format 1, as the first release wrote it. Never edit this: every release must open it.
FORMAT_1_FILES = {
    "marula_handler.py": '''\
"""TorchServe wants a file that defines exactly one class."""

try:
    from marula.torchserve.handler import MarulaHandler
except ImportError as error:
    raise RuntimeError(f"Marula must be installed in the Python that runs TorchServe: {error}") from error


class Handler(MarulaHandler):
    pass
''',
    "model-config.yaml": "minWorkers: 1\ncontinuousBatching: true\nbatchSize: 256\nmaxBatchDelay: 1\n",
    "model/config.json": "{}",
    "adapters/default/adapter_config.json": "{}",
}
FORMAT_1_TORCHSERVE = {
    "runtime": "python",
    "model": {
        "modelName": "a",
        "modelVersion": "1.0",
        "handler": "marula_handler.py",
        "configFile": "model-config.yaml",
    },
    "archiverVersion": "0.12.0",
}
FORMAT_1_SETTINGS = {
    "model": "model",
    "adapter": "adapters/default",
    "adapters": {"far": "gs://bucket/far", "hub": "org/name@" + "a" * 40},
    "pins": {"gs://bucket/far": {"adapter_config.json": 17}},
    "task": "text-generation",
    "precision": "bfloat16",
    "quantization": "int8",
    "max_model_len": 512,
}


@pytest.fixture(scope="module")
def mar(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    assert marula("pack", stub_model(root / "model"), "-o", root / "a.mar") == 0
    return root / "a.mar"


@pytest.fixture
def fetcher(tmp_path):
    return Fetcher(tmp_path / "deep" / "cache")


def test_format_1_still_opens(tmp_path, fetcher):
    listed = {
        name: {"size": len(text), "sha256": hashlib.sha256(text.encode()).hexdigest()}
        for name, text in FORMAT_1_FILES.items()
    }
    manifest = {"format": 1, "packed_by": "marula 0.1.0", "settings": FORMAT_1_SETTINGS, "files": listed}
    manifest["source"] = {"model": "/models/base", "adapter": "/models/lora"}
    unlisted = {"marula.json": json.dumps(manifest), "MAR-INF/MANIFEST.json": json.dumps(FORMAT_1_TORCHSERVE)}
    folder = open_archive(str(zipped(tmp_path / "a.mar", FORMAT_1_FILES | unlisted)), fetcher)
    inside = {"model": str(folder / "model"), "adapter": str(folder / "adapters/default")}
    assert archive_settings(folder) == FORMAT_1_SETTINGS | inside
    check_serving_files(folder, read_manifest(folder))


def test_a_later_format_asks_for_an_upgrade(mar):
    with pytest.raises(ModelError, match=r"format 2.*Upgrade"):
        parse_manifest(json.dumps(manifest_of(mar) | {"format": 2}).encode(), "a.mar")


def test_workers_that_start_together_unpack_once(mar, fetcher, monkeypatch):
    unpack, calls = Mar.unpack, []
    monkeypatch.setattr(Mar, "unpack", lambda *arguments: calls.append(unpack(*arguments)))
    with ThreadPoolExecutor(4) as threads:
        (folder,) = set(threads.map(open_archive, [str(mar)] * 8, [fetcher] * 8))
    assert len(calls) == 1
    assert contents(folder) == entries(mar)
    assert is_archive(str(mar)) and is_archive(str(folder)) and not is_archive(str(folder / "model"))
    assert open_archive(str(folder), fetcher) == folder


def test_an_unpacked_archive_that_lost_a_file_is_refused(mar, fetcher):
    folder = open_archive(str(mar), fetcher)
    (folder / "model/config.json").unlink()
    with pytest.raises(ModelError, match=r"model/config\.json is missing"):
        archive_settings(folder)


@pytest.mark.parametrize(
    "name", ["../out", "model/../../../../../out", "{}/out", "model\\..\\out", "model/config.json/x"]
)
def test_nothing_is_written_outside_the_folder(mar, tmp_path, fetcher, name):
    bad = altered(mar, tmp_path / "bad.mar", {name.format(tmp_path): b"x"})
    with pytest.raises(MarulaError, match=r"no path inside|file and as a folder"):
        open_archive(str(bad), fetcher)
    assert list(contents(tmp_path)) == ["bad.mar"]


def test_a_link_is_unpacked_as_a_plain_file(mar, tmp_path, fetcher):
    files = entries(altered(mar, tmp_path / "a.mar", {"model/link": b"../../.."}))
    link = zipfile.ZipInfo("model/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    files[link] = files.pop("model/link")
    path = open_archive(str(zipped(tmp_path / "a.mar", files)), fetcher) / "model/link"
    assert not path.is_symlink() and path.read_bytes() == b"../../.."


@pytest.mark.parametrize(
    "setting",
    [
        {"trust_remote_code": True},
        {"host": "0.0.0.0"},
        {"adapter_root": "/"},
        {"model": "/srv/models/private"},
        {"model": "org/unpinned"},
        {"adapter": "adapters/../.."},
        {"adapters": {"a": "~/private"}},
    ],
    ids=str,
)
def test_an_archive_cannot_grant_itself_more(mar, tmp_path, fetcher, setting):
    with pytest.raises(ModelError, match="not valid"):
        open_archive(str(altered(mar, tmp_path / "bad.mar", **setting)), fetcher)


def test_files_must_be_those_of_the_manifest(mar, tmp_path, fetcher):
    files = entries(mar)
    weights = "model/model.safetensors"
    for changed, cause in (
        (files | {"sitecustomize.py": b""}, "sitecustomize"),
        ({name: content for name, content in files.items() if name != weights}, weights),
        (files | {weights: files[weights][:-1] + b"x"}, "SHA-256"),
        ({"MAR-INF/MANIFEST.json": b"{}"}, "did not make it"),
    ):
        with pytest.raises(ModelError, match=cause):
            open_archive(str(zipped(tmp_path / "bad.mar", changed)), fetcher)
    assert not fetcher.cache.entries()


def test_expansion_is_limited(mar, tmp_path, fetcher, monkeypatch):
    monkeypatch.setattr(read, "EXPANSION_ALLOWANCE", 10**6)
    small = altered(mar, tmp_path / "small.mar", {"model/vocab.txt": bytes(10**5)}, zipfile.ZIP_DEFLATED)
    assert contents(open_archive(str(small), fetcher)) == entries(small)
    large = altered(mar, tmp_path / "large.mar", {"model/vocab.txt": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelError, match="would expand"):
        open_archive(str(large), fetcher)
    with pytest.raises(ModelError, match="neither stored nor deflated"):
        open_archive(str(altered(mar, tmp_path / "lzma.mar", compression=zipfile.ZIP_LZMA)), fetcher)


@settings(max_examples=200)
@given(st.data())
def test_a_damaged_archive_gives_the_right_files_or_an_error(mar, data):
    content = bytearray(mar.read_bytes())
    # The directory at the end is the part that no checksum covers.
    places = st.integers(0, len(content) - 1) | st.integers(content.index(b"PK\x01\x02"), len(content) - 1)
    for place, byte in data.draw(st.lists(st.tuples(places, st.integers(0, 255)), max_size=3)):
        content[place] = byte
    with tempfile.TemporaryDirectory() as root, contextlib.suppress(ModelError):
        (Path(root) / "a.mar").write_bytes(content[: data.draw(st.none() | places)])
        assert contents(open_archive(f"{root}/a.mar", Fetcher(Path(root) / "cache"))) == entries(mar)


@given(
    st.sampled_from(["format", "settings", "source", "files", "packed_by"]),
    st.recursive(
        st.none() | st.integers() | st.text(max_size=5),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(["model", "adapters", "pins", "size", "sha256", ".."]), inner)
        ),
    ),
)
def test_a_manifest_of_any_form_gives_no_crash(mar, key, value):
    with contextlib.suppress(MarulaError):
        manifest = parse_manifest(json.dumps(manifest_of(mar) | {key: value}).encode(), "a.mar")
        assert parse_manifest(manifest.encode(), "a.mar") == manifest
