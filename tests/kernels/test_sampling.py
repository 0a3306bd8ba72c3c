"""The kernels that pick tokens agree with the plain PyTorch, and that agrees with transformers."""

import importlib
import random

import numpy as np
import pytest
import torch
import transformers

from marula.kernels import sampling, token_picker
from marula.kernels.sampling import NO_TOKEN, ROW_OPTIONS

GPU = torch.cuda.is_available()
# NumPy remarks on infinities in Triton's interpreter.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(params=["cpu", "cuda"])
def pick(request):
    """A kernel that takes and gives tensors on the CPU, and whether it is quick."""
    if request.param == "cuda":
        pytest.importorskip("triton")
    kernel = importlib.import_module(f"marula.kernels.{request.param}.sampling").pick_tokens
    device = request.param if GPU else "cpu"
    return lambda scores, options: kernel(scores.to(device), options).cpu(), device == request.param


def random_rows(count, width, dtype):
    draw = random.Random(width)
    torch.manual_seed(width)
    scores, options = torch.randn(count, width + 3), []
    for row in scores:
        row.mul_(draw.choice([0, 0.3, 3, 3, 300])).add_(draw.choice([0, 20, -20]))
        row[1:][torch.rand(width + 2) < draw.choice([0, 0, 0.5, 0.999])] = draw.choice([-torch.inf, -6e4])
        temperature = draw.choice([0, 1e-5, 0.7, 0.7, 1, 2, 1e30])
        top_k = draw.choice([0, 0, 1, 2, 50, width - 1]) % width
        top_p, min_p = draw.choice([1, 0.9, 0.9, 0.31, 1e-50]), draw.choice([0, 0, 0, 0.05, 1])
        options.append((draw.getrandbits(64) - 2**63, top_k, temperature, top_p, min_p))
    return scores.to(dtype)[:, :width], np.array(options, ROW_OPTIONS)


@pytest.mark.parametrize(
    ("width", "dtype"), [(7, torch.float32), (301, torch.float16), (9001, torch.float32)]
)
def test_kernels_pick_what_pytorch_does(pick, width, dtype):
    kernel, quick = pick
    scores, options = random_rows(300 if quick else 16, width, dtype)
    assert kernel(scores, options).tolist() == sampling.pick_tokens(scores, options).tolist()


def test_rows_that_are_not_finite_get_no_token(pick):
    scores = torch.randn(8, 300)
    scores[:2, 299], scores[2:4, 0], scores[4:6] = torch.nan, torch.inf, -torch.inf
    options = np.array([(0, 0, 0, 1, 0), (1, 5, 1, 0.5, 0)] * 4, ROW_OPTIONS)
    for picker in (pick[0], sampling.pick_tokens):
        assert (picker(scores, options) == NO_TOKEN).tolist() == [True] * 6 + [False] * 2


def test_ties_are_cut_as_in_transformers():
    scores = torch.tensor([[2.0, 1, 1, 0, 1, 1, 0, -1, 0, 1]])
    for top_k, top_p in [(2, 1), (7, 1), (0, 0.6), (3, 0.6)]:
        warpers = [transformers.TopKLogitsWarper(top_k or 10), transformers.TopPLogitsWarper(top_p)]
        left = transformers.LogitsProcessorList(warpers)(None, scores)[0].isfinite()
        options = np.array([(key << 40, top_k, 1, top_p, 0) for key in range(400)], ROW_OPTIONS)
        drawn = sampling.pick_tokens(scores.expand(400, -1), options)
        assert drawn.unique().tolist() == left.nonzero()[:, 0].tolist()


def test_pytorch_reads_no_score_on_the_host():
    scores, options = random_rows(20, 64, torch.float32)
    picker = token_picker.token_picker(torch.device("meta"), 64, scores.dtype, greedy=False)
    assert picker(scores.to("meta"), options).shape == (20,)
