import platform
import subprocess
import sys

import pytest

# The thresholds only ever rise, so it takes a new process.
GIVEN_BACK = """
import psutil, torch
from marula.kernels.memory import keep_freed_memory

def given_back(size):
    activations = torch.ones(size, dtype=torch.uint8)
    before = psutil.Process().memory_info().rss
    del activations
    return before - psutil.Process().memory_info().rss >= size // 2

print(given_back(2**23), keep_freed_memory(), given_back(2**24))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's rule")
def test_freed_activations_keep_their_pages():
    assert subprocess.check_output([sys.executable, "-c", GIVEN_BACK]).split() == [b"True", b"None", b"False"]
