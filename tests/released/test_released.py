"""What users made with release 0.1.0 keeps working. Never change or remake the files beside this one.

`format-1.mar` is a tiny Llama with an adapter, packed by that release. `marula-extras` is the package in its
docs/extending.md.
"""

import json
import zipfile
from pathlib import Path

import pytest

from marula.archive.read import archive_settings, open_archive
from marula.runtime import Runtime
from marula.settings import load_settings
from marula.storage import Fetcher
from tests import tiny
from tests.folders import marula

ARCHIVE = Path(__file__).with_name("format-1.mar")


@pytest.fixture
def sources(tmp_path):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    return tmp_path / "model", tmp_path / "adapters" / "default"


def test_its_archive_answers_as_its_sources(sources):
    (base, adapter), prompts = sources, tiny.prompts(3)
    packed = archive_settings(open_archive(str(ARCHIVE), Fetcher()))
    runtime = Runtime(load_settings({"precision": "float32"}, packed, environ={}))
    for name, folder in (("default", adapter), ("base", None)):
        options = {"max_tokens": 8, "temperature": 0, "adapter": name}
        answers = runtime.predict([{"prompt": each} | options for each in prompts])
        assert [each["text"] for each in answers] == tiny.reference_texts(base, prompts, 8, folder)
    runtime.close()


@pytest.mark.torchserve
def test_its_archive_is_verified_on_torchserve(sources, capsys):
    base, adapter = sources
    assert marula("verify", ARCHIVE, "--against", base, "--adapter", adapter, "--strict", "--json") == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "verified"
