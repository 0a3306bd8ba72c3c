import pytest

from tests.server import paced


@pytest.fixture(scope="session")
def paced_env(tiny_llama, tmp_path_factory):
    """The variables with which a server runs the paced task."""
    return paced.environment(tmp_path_factory.mktemp("paced"), tiny_llama)
