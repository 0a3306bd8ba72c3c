"""The checkpoints that quantization tools wrote, and ways to load and compare them."""

import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from marula.models import loading
from marula.quantization.int4 import Int4Weights
from marula.settings import Settings
from marula.tasks.base import ModelSpec
from marula.tasks.loading import load_model

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = sorted(path.stem for path in (FIXTURES / "expected").iterdir())
FORMATS = FIXTURES / "formats"
FORMAT_NAMES = sorted(path.stem for path in (FORMATS / "expected").iterdir())


def expected(name):
    return load_file(FIXTURES / "expected" / f"{name}.safetensors")


def spec(folder, dtype=torch.float32, device="cpu", **settings):
    return ModelSpec(Path(folder), Settings(**settings), torch.device(device), dtype, {})


def load(folder, dtype=torch.float32, device="cpu", auto_class=AutoModelForCausalLM, **settings):
    return load_model(auto_class, spec(folder, dtype, device, **settings))


def loaded(folder, auto_class=AutoModelForCausalLM, may_lack=(), **settings):
    return loading.load(auto_class, spec(folder, **settings), may_lack)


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


def rounded_copy(source, target, method, auto_class):
    """Write any architecture as AWQ or GPTQ by plain rounding, for those that the real tools do not take.

    Returns the folder of a plain model that has the rounded weights.
    """
    model, packed = auto_class.from_pretrained(source), {}
    for name, layer in model.named_modules():
        # The layers of the repeated blocks have a number in their names.
        if not (isinstance(layer, torch.nn.Linear | Conv1D) and re.search(r"\.\d+\.", name)):
            continue
        weight = layer.weight.data if isinstance(layer, Conv1D) else layer.weight.data.T
        parts = round_to_int4(weight, method)
        packed[name] = {f"{name}.{key}": part for key, part in parts.items()}

    def replace_weights(tensors):
        for name, parts in packed.items():
            del tensors[f"{name}.weight"]
            tensors.update(parts)

    plain = shutil.copytree(source, target.with_name(f"{target.name}-plain"))
    model.save_pretrained(plain)
    stored = {"quant_method": method, "bits": 4, "group_size": 16}
    changed_copy(plain, target, lambda config: config.update(quantization_config=stored), replace_weights)
    return plain


def round_to_int4(weight, method):
    """Round [in, out] weights in place, and give their layer's tensors."""
    groups = weight.unflatten(0, (-1, 16))
    scales = ((groups.amax(1) - groups.amin(1)) / 15).half()
    zeros = (-groups.amin(1) / scales).round().clamp(1, 15)
    codes = (groups / scales[:, None] + zeros[:, None]).round().clamp(0, 15)
    groups.copy_((codes - zeros[:, None]) * scales[:, None])
    if method == "awq":
        order = [0, 2, 4, 6, 1, 3, 5, 7]
        parts = {"qweight": _words(codes.flatten(0, 1), order), "qzeros": _words(zeros, order)}
    else:
        parts = {"qweight": _words(codes.flatten(0, 1).T, range(8)).T, "qzeros": _words(zeros - 1, range(8))}
        parts["g_idx"] = torch.arange(len(weight), dtype=torch.int32) // 16
    return {key: part.contiguous() for key, part in (parts | {"scales": scales}).items()}


def _words(codes, order):
    eights = codes.int().unflatten(1, (-1, 8))
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order))
