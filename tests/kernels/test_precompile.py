import importlib
import pkgutil
from unittest import mock

from marula.kernels import cpu
from marula.kernels.precompile import precompile


def test_every_kernel_is_compiled_ahead(monkeypatch):
    kernels = {}
    for found in pkgutil.iter_modules(cpu.__path__, f"{cpu.__name__}."):
        module = importlib.import_module(found.name)
        for name, value in list(vars(module).items()):
            if getattr(value, "targetoptions", {}).get("parallel"):
                kernels[found.name, name] = mock.Mock(wraps=value)
                monkeypatch.setattr(module, name, kernels[found.name, name])
    precompile()
    assert kernels
    assert [name for name, kernel in kernels.items() if not kernel.called] == []
