"""The checkpoints that autoawq and gptqmodel wrote, and ways to load and compare them."""

import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from marula.quantization.int4 import Int4Weights
from marula.settings import Settings
from marula.tasks.base import ModelSpec
from marula.tasks.loading import load_model

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(path.stem for path in (FIXTURES / "expected").iterdir())


def expected(name):
    return load_file(FIXTURES / "expected" / f"{name}.safetensors")


def spec(folder, dtype=torch.float32, device="cpu", **settings):
    return ModelSpec(Path(folder), Settings(**settings), torch.device(device), dtype, {})


def load(folder, dtype=torch.float32, device="cpu", auto_class=AutoModelForCausalLM, **settings):
    return load_model(auto_class, spec(folder, dtype, device, **settings))


def distance(found, wanted):
    """The size of the difference, as a share of the size of what was wanted."""
    found, wanted = found.detach().float().cpu(), wanted.detach().float().cpu()
    assert found.shape == wanted.shape
    return float((found - wanted).norm() / wanted.norm())


def changed_copy(source, target, config=None, tensors=None):
    """Copy a one-file checkpoint. `config` and `tensors` are functions that change those in place."""
    shutil.copytree(source, target)
    if config:
        values = json.loads((target / "config.json").read_bytes())
        config(values)
        (target / "config.json").write_text(json.dumps(values))
    if tensors:
        values = load_file(source / "model.safetensors")
        tensors(values)
        save_file(values, target / "model.safetensors", {"format": "pt"})
    return target


def random_weights(outputs, inputs, group_size, act_order=False, bias=False, device="cpu"):
    """Int4 weights, and the float32 matrix that they stand for, worked out column by column."""
    torch.manual_seed(outputs + inputs)
    groups = -(-inputs // group_size)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=device)
    zeros = torch.randint(16, (outputs, groups), dtype=torch.uint8, device=device)
    scales = (0.01 + 0.02 * torch.rand(outputs, groups, device=device)).half()
    order = torch.randperm(inputs, device=device) if act_order else None
    columns = torch.arange(inputs, device=device)
    group = columns // group_size
    dense = torch.empty(outputs, inputs, device=device)
    dense[:, columns if order is None else order] = (codes.float() - zeros[:, group]) * scales[:, group]
    biases = torch.randn(outputs, device=device).half() if bias else None
    return Int4Weights(codes, scales, zeros, group_size, order, biases), dense
