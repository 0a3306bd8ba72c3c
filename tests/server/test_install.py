"""Marula serves when it is installed away from its checkout. Only its dependencies are borrowed from here."""

import configparser
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests import tiny
from tests.servers import serve

ROOT = Path(__file__).parents[2]
PIP = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, text=True, stdout=subprocess.PIPE).stdout


def test_setup_cfg_lists_every_sub_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    folders = {path.parent.relative_to(ROOT / "handler") for path in (ROOT / "handler").rglob("*.py")}
    assert set(setup["options"]["packages"].split()) == {
        ".".join(("marula", *each.parts)) for each in folders
    }


@pytest.mark.parametrize(
    ("origin", "backend"),
    [pytest.param("wheel", "torchserve", marks=pytest.mark.torchserve), ("git", "embedded")],
)
def test_an_installed_copy_answers(origin, backend, tiny_llama, tmp_path):
    source, home = tmp_path / "source", tmp_path / "mon environnement é"
    shutil.copytree(ROOT / "handler", source / "handler", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if origin == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("marula-*.whl")
    else:
        git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
            run(*git, *arguments, cwd=source)
        requirement = f"git+{source.as_uri()}"

    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    (site,) = home.glob("lib/python*/site-packages")
    # A folder that is added this way has its own .pth files ignored, and so the checkout stays out of reach.
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(python, *PIP[1:], "install", *OFFLINE, "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    assert run(python, "-c", "import marula; print(marula.__file__)", cwd=tmp_path).startswith(str(site))

    flags = ("--backend", backend, "--precision", "float32")
    with serve(
        tiny_llama, *flags, program=home / "bin" / "marula", cwd=tmp_path, env={"LC_ALL": "C"}
    ) as server:
        (answer,) = server.predict(["Hello"], max_tokens=5, temperature=0)
        assert [answer["text"]] == tiny.reference_texts(tiny_llama, ["Hello"], 5)
        assert server.worker().cmdline()[0] == str(python)
        assert "<html" in server.get("/").text
