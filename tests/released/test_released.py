"""What users made with release 0.1.0 keeps working. Never change or remake the files beside this one.

`format-1.mar` is a tiny Llama with an adapter, packed by that release. `marula-extras` is the package in its
docs/extending.md.
"""

import json
import zipfile
from pathlib import Path

from tests import tiny
from tests.folders import marula
from tests.servers import serve

ARCHIVE = Path(__file__).with_name("format-1.mar")


def test_its_archive_serves_and_verifies(tmp_path, capsys):
    with zipfile.ZipFile(ARCHIVE) as archive:
        archive.extractall(tmp_path)
    base, adapter, prompts = tmp_path / "model", tmp_path / "adapters" / "default", tiny.prompts(3)
    with serve(ARCHIVE, "--backend", "embedded", "--precision", "float32") as server:
        for name, folder in (("default", adapter), ("base", None)):
            answers = server.predict(prompts, max_tokens=8, temperature=0, adapter=name)
            assert [each["text"] for each in answers] == tiny.reference_texts(base, prompts, 8, folder)

    capsys.readouterr()
    sources = ["--against", base, "--adapter", adapter]
    assert marula("verify", ARCHIVE, *sources, "--strict", "--json", "--backend", "embedded") == 0
    assert json.loads(capsys.readouterr().out)["verdict"] == "verified"
