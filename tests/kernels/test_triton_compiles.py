"""Every Triton kernel compiles for the GPUs that Vertex AI rents, and fits their shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def report():
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compiling"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("card", ["sm80", "sm89", "sm90", "sm120"])
def test_each_launch_fits_in_shared_memory(report, card):
    launches = report["shared_memory"][card]
    assert launches
    assert [(launch, size) for launch, size in launches if size > report["limits"][card]] == []


def test_no_kernel_is_left_out(report):
    assert report["unreached"] == [], "launch these from a file in tests/kernels/launches"


def test_stopping_early_gives_the_figure_of_a_whole_compilation(report):
    early, whole = zip(*report["samples"], strict=True)
    assert early == whole and all(whole)
