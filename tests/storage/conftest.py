import pytest

from marula.storage import Fetcher
from tests.fake_gcs import FakeGcs
from tests.fake_hub import FakeHub


@pytest.fixture
def gcs():
    with FakeGcs(page_size=3) as server:
        yield server


@pytest.fixture
def hub(tmp_path):
    with FakeHub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def fetcher(tmp_path):
    return Fetcher(tmp_path / "cache")
