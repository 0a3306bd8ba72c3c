"""Which way of picking tokens a device uses."""

import functools
import importlib

import numpy as np
import torch

from .autotune import fastest
from .backends import triton_gemm
from .sampling import ROW_OPTIONS, TokenPicker, pick_tokens

_TRIAL_ROWS = 32


@functools.cache
def token_picker(device: torch.device, vocabulary: int, dtype: torch.dtype, greedy: bool) -> TokenPicker:
    """For steps whose rows are all `greedy`, or for the others. On a GPU, the first call times the ways."""
    if device.type != "cpu" and triton_gemm(device) is None:
        return pick_tokens
    native: TokenPicker = importlib.import_module(f".{device.type}.sampling", __package__).pick_tokens
    if device.type == "cpu":
        return native
    generator = torch.Generator(device).manual_seed(0)
    scores = torch.randn(_TRIAL_ROWS, vocabulary, generator=generator, device=device).mul_(3).to(dtype)
    top_k = min(50, vocabulary - 1)
    rows = [(row, top_k * (row % 2), 0.7 * (not greedy), 0.9, 0) for row in range(_TRIAL_ROWS)]
    options = np.array(rows, ROW_OPTIONS)

    def one_row_and_many(picker: TokenPicker) -> torch.Tensor:
        return torch.cat([picker(scores[:1], options[:1]), picker(scores, options)])

    # One verdict serves every type and number of rows, so that a row's company cannot change its rounding.
    pickers = {"torch": pick_tokens, "triton": native}
    trials = {name: functools.partial(one_row_and_many, picker) for name, picker in pickers.items()}
    return pickers[fastest(("sampling", greedy), device, trials)]
