import numpy as np
import torch

from marula.kernels.cuda.sampling import pick_tokens
from marula.kernels.sampling import ROW_OPTIONS


def launch(dtype, device):
    pick_tokens(torch.empty(2, 151936, dtype=dtype, device=device), np.zeros(2, ROW_OPTIONS))
