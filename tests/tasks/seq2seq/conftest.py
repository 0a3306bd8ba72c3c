import functools

import pytest

from tests import tiny_seq2seq
from tests.tasks.seq2seq.support import serve


@pytest.fixture(scope="session")
def seq2seq_folder(tmp_path_factory):
    return functools.cache(lambda kind: tiny_seq2seq.seq2seq_lm(tmp_path_factory.mktemp(kind), kind))


@pytest.fixture(scope="session")
def seq2seq_runtime(seq2seq_folder):
    return functools.cache(lambda kind: serve(seq2seq_folder(kind)))
