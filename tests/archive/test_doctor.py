import json
from importlib import metadata

import pytest

from tests.folders import marula


def findings(capsys, code):
    assert marula("doctor", "--json") == code
    found = json.loads(capsys.readouterr().out)["findings"]
    assert all((each["severity"] == "ok") == (each["remedy"] is None) for each in found)
    return {each["place"]: each for each in found}


def test_it_reports_versions_disks_and_devices(capsys):
    found = findings(capsys, 0)
    assert found["torch"]["detail"] == metadata.version("torch")
    assert "free" in found["cache"]["detail"]
    assert "used" in found["cpu"]["detail"] and "reserved" in found["cpu"]["detail"]


@pytest.mark.parametrize(("version", "severity"), [(None, "warning"), ("1.8.0_402", "warning"), ("21", "ok")])
def test_java(tmp_path, monkeypatch, capsys, version, severity):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    if version:
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/java").write_text(f"#!/bin/sh\necho 'openjdk version \"{version}\"' >&2\n")
        (tmp_path / "bin/java").chmod(0o755)
    assert findings(capsys, 0)["java"]["severity"] == severity


def test_each_fault_has_its_remedy(tmp_path, monkeypatch, capsys):
    installed = metadata.version

    def version(name):
        if name == "diffusers":
            raise metadata.PackageNotFoundError(name)
        return "4.0" if name == "transformers" else installed(name)

    monkeypatch.setattr(metadata, "version", version)
    (tmp_path / "file").touch()
    monkeypatch.setenv("MARULA_CACHE_DIR", str(tmp_path / "file" / "cache"))
    found = findings(capsys, 1)
    assert found["extra diffusers"]["severity"] == "warning"
    assert "pip install 'transformers" in found["transformers"]["remedy"]
    assert "MARULA_CACHE_DIR" in found["cache"]["remedy"]
    monkeypatch.setenv("PRECISION_LOADING_MODE", "3bit")
    assert "3bit" in findings(capsys, 1)["settings"]["detail"]
