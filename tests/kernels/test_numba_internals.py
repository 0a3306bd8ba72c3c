"""Compiled kernels are kept by the content of their sources."""

import importlib
import shutil
import sys

import numba
import pytest

from marula.kernels.cpu import numba_internals
from tests.sources import modules_matching

SOURCES = {
    "__init__.py": "",
    "constants.py": "FACTOR = 2\n",
    "unrelated.py": "OTHER = 1\n",
    "routines.py": """
from marula.kernels.cpu.target import routine
from .constants import FACTOR

@routine
def scale(x):
    return x * FACTOR
""",
    "top.py": """
from marula.kernels.cpu.target import kernel
from . import routines

def make(addend):
    @kernel
    def run(x):
        return routines.scale(x) + addend
    return run
""",
}


@pytest.mark.filterwarnings("ignore::numba.NumbaPerformanceWarning")
def test_only_a_change_in_what_a_kernel_imports_compiles_it_again(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(checkout, addend=1, later=(), **edits):
        """As a new process would: the result, and whether it came from the cache."""
        package = tmp_path / checkout / "toy_kernels"
        shutil.rmtree(package, ignore_errors=True)
        package.mkdir(parents=True)
        for name, source in SOURCES.items():
            (package / name).write_text(edits.get(name[:-3], source))
        monkeypatch.syspath_prepend(package.parent)
        numba_internals._read.cache_clear()
        try:
            top = importlib.import_module("toy_kernels.top")
            for name, source in later:
                (package / name).write_text(source)
            compiled = top.make(addend)
            return compiled(10), bool(compiled.stats.cache_hits)
        finally:
            for name in [name for name in sys.modules if name.startswith("toy_kernels")]:
                del sys.modules[name]

    # An upgrade under a running server must not file the old code under the new source.
    assert run("a", later=[("constants.py", "FACTOR = 3\n")]) == (21, False)
    assert run("b", unrelated="OTHER = 2\n") == (21, True)
    assert run("a", constants="FACTOR = 3\n") == (31, False)
    assert run("a", addend=5) == (25, False)
    assert run("a") == (21, True)


def test_the_cpu_has_features():
    assert any(each.startswith("+") for each in numba_internals.cpu_features())


def test_no_other_module_uses_the_private_api():
    assert modules_matching(r"numba\.core|numba import core") == {"numba_internals.py"}
