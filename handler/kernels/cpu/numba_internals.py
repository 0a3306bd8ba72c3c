"""Every use of Numba's private API, and with it a cache of compiled kernels that cannot go stale.

Numba's own cache watches only the file that defines a kernel, although the routines and constants of other
files are compiled into it. Here an entry is named after the content of all of them.
"""

import ast
import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from numba.core import caching, cgutils, codegen

__all__ = ["cache_by_content", "cgutils", "cpu_features", "read_sources"]


def cpu_features() -> set[str]:
    """LLVM's features of the CPU that Numba compiles for, such as "+avx2"."""
    named = numba.config.CPU_FEATURES
    return set((codegen.get_host_cpu_features() if named is None else named).split(","))


@functools.cache
def _read(name: str) -> tuple[str, frozenset[str]]:
    """A module's source, and the modules of its own distribution that it imports."""
    module: Any = sys.modules[name]
    source = module.__loader__.get_source(name)
    imported = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), module.__package__)
            children = [f"{parent}.{alias.name}" for alias in node.names]
            imported |= {child if child in sys.modules else parent for child in children}
    return source, frozenset(each for each in imported if each.split(".")[0] == name.split(".")[0])


def read_sources(name: str) -> list[str]:
    """The source of a module, and of all that it imports at any remove.

    The first reading is kept. Make it on import, since a file may be replaced before its kernels compile.
    """
    found, waiting = set(), {name}
    while waiting:
        found |= waiting
        waiting = {each for module in waiting for each in _read(module)[1]} - found
    return [_read(each)[0] for each in sorted(found)]


def _digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


class _OneFolder:
    """Numba names a folder after the source's path, which would keep equal checkouts from sharing it."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return "marula"


class _NamedFolder(_OneFolder, caching.UserProvidedCacheLocator):
    pass


class _UserFolder(_OneFolder, caching.UserWideCacheLocator):
    pass


class _Entries(caching.CompileResultCacheImpl):
    _locator_classes = (_NamedFolder, caching.InTreeCacheLocator, _UserFolder)


class _ContentCache(caching.FunctionCache):
    _impl_class = _Entries

    def _index_key(self, signature: Any, generator: Any) -> str:
        # An index for each entry: two processes that add to one index can give two entries the same file.
        key = _digest(self._py_func.__qualname__, str(signature), generator.magic_tuple())
        name = f"{self._py_func.__name__}-{key}"
        self._cache_file = caching.IndexDataCacheFile(self.cache_path, name, source_stamp=key)
        return key


def cache_by_content(compiler: Callable[[Any], Any], function: Any) -> Any:
    """`compiler(function)`, cached. What `function` closes over must be constants with a telling `repr`."""
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    versions = (sys.version_info[:2], numba.__version__, llvmlite.__version__)
    # The digest goes in the symbol's name too. Otherwise only a counter tells one closure from another, so
    # two that were compiled in different processes can clash when a third loads both.
    function.__qualname__ += "_" + _digest(
        read_sources(function.__module__), function.__code__.co_firstlineno, constants, versions
    )
    dispatcher = compiler(function)
    dispatcher._cache = _ContentCache(function)
    return dispatcher
