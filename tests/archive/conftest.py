import gc
import json

import pytest

from tests.folders import marula


@pytest.fixture
def verify(capsys, monkeypatch):
    """Gives the exit code, and each check by its subject."""
    # A full collection before each reference takes longer than these models do.
    monkeypatch.setattr(gc, "collect", lambda: 0)

    def run(mar, *flags, backend="embedded"):
        capsys.readouterr()
        code = marula("verify", mar, "--json", "--backend", backend, *flags)
        report = json.loads(capsys.readouterr().out)
        return code, {check["subject"]: check for check in report["checks"]}

    return run
