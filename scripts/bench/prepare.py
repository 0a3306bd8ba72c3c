"""Models, adapters and environments that the text benchmarks need. Each is made once, and kept."""

import functools
import json
import math
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import random_models
from harness import CACHE

from marula.settings import load_settings

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}

# optimum-intel also asks for torchvision, which text models do not need and which would replace torch.
_EXPORTER = "optimum-intel==2.4.0"
_OPENVINO = ("openvino-genai", "nncf", "optimum~=2.3.0", "transformers<5.16", "huggingface-hub<2")
_OPENVINO += ("requests", "setuptools", "pillow")
_USUAL_GROUP = 128


def _kept(name: str, make: Callable[[Path], Any]) -> Path:
    """A virtual environment cannot be renamed, so a marker says that a folder is complete."""
    target = CACHE / name.strip("/").replace("/", "--").replace(":", "-")
    if not (target / ".complete").exists():
        print(f"preparing {target}", file=sys.stderr)
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir(parents=True)
        make(target)
        (target / ".complete").touch()
    return target


def _run(*command: Any) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)


@functools.cache
def folder(model: str) -> Path:
    if random_models.is_random(model):
        return _kept(model, functools.partial(random_models.write, model))
    return load_settings().fetcher().model(model)


def openvino_python() -> Path:
    def make(target: Path) -> None:
        _run(sys.executable, "-m", "venv", target)
        pip = (target / "bin/pip", "install", "--quiet")
        # Only the export uses torch. This is the build that Marula has, so pip finds it where it found that.
        _run(*pip, f"torch=={version('torch').partition('+')[0]}")
        _run(*pip, *_OPENVINO)
        _run(*pip, "--no-deps", _EXPORTER)

    return _kept("openvino-venv", make) / "bin/python"


def openvino_model(model: str, weights: str, task: str = "text-generation-with-past") -> Path:
    """`weights` is fp32, fp16 or int8."""
    export = (openvino_python().with_name("optimum-cli"), "export", "openvino", "--weight-format", weights)
    return _kept(
        f"{model}-openvino-{weights}",
        lambda target: _run(
            *export, "--library", "transformers", "--task", task, "-m", folder(model), target
        ),
    )


def adapters(model: str, count: int, rank: int, targets: str) -> list[Path]:
    """Random adapters, small enough that the model still writes English."""

    def make(target: Path) -> None:
        import torch
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM")
        tuned = get_peft_model(AutoModelForCausalLM.from_pretrained(folder(model)), config)
        torch.manual_seed(0)
        for number in range(count):
            for parameter in tuned.parameters():
                if parameter.requires_grad:
                    parameter.data.normal_(std=0.01)
            tuned.save_pretrained(target / f"lora{number}")

    root = _kept(f"{model}-{count}-adapters-rank-{rank}", make)
    return [root / f"lora{number}" for number in range(count)]


def four_bit(model: str, method: str) -> Path:
    """An awq or gptq checkpoint by plain rounding. It runs as fast as a calibrated one, but answers worse."""

    def make(target: Path) -> None:
        from safetensors.torch import load_file, save_file

        shutil.copytree(folder(model), target, ignore=lambda *_: ["model.safetensors"], dirs_exist_ok=True)
        config, tensors = json.loads((folder(model) / "config.json").read_bytes()), {}
        group = math.gcd(_USUAL_GROUP, config["hidden_size"], config["intermediate_size"])
        for name, tensor in load_file(folder(model) / "model.safetensors").items():
            parts = _rounded(tensor, method, group) if name.endswith("_proj.weight") else {}
            tensors |= {name.removesuffix("weight") + part: parts[part] for part in parts} or {name: tensor}
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
        layout = {"version": "gemm", "zero_point": True} if method == "awq" else {"sym": True}
        config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": group} | layout
        (target / "config.json").unlink()
        (target / "config.json").write_text(json.dumps(config, indent=2))

    return _kept(f"{model}-{method}", make)


def _rounded(weight: Any, method: str, group: int) -> dict[str, Any]:
    import torch

    def packed(values: Any, order: list[int]) -> Any:
        nibbles = values.unflatten(-1, (-1, 8))[..., order] << torch.arange(0, 32, 4)
        return nibbles.sum(-1).int()

    groups = weight.float().T.unflatten(0, (-1, group))
    scales = (groups.abs().amax(1) / 7.5).clamp(min=1e-6).half().contiguous()
    levels = ((groups / scales[:, None]).round() + 8).clamp(0, 15).long().flatten(0, 1)
    zeros, in_order = torch.full(scales.shape, 8), list(range(8))
    if method == "awq":
        qweight = packed(levels, [0, 2, 4, 6, 1, 3, 5, 7]).contiguous()
        return {"qweight": qweight, "qzeros": packed(zeros, in_order), "scales": scales}
    return {
        "qweight": packed(levels.T, in_order).T.contiguous(),
        # GPTQ files hold each zero point less one.
        "qzeros": packed(zeros - 1, in_order),
        "scales": scales,
        "g_idx": (torch.arange(len(levels)) // group).int(),
    }


def weightless(model: str) -> Path:
    """A Llama with `model`'s tokenizer and next to no weights. Serving it shows what an idle worker takes."""

    def make(target: Path) -> None:
        from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

        tokenizer = AutoTokenizer.from_pretrained(folder(model))
        tokenizer.save_pretrained(target)
        shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **shape)
        LlamaForCausalLM(config).bfloat16().save_pretrained(target)

    return _kept(f"{model}-weightless", make)
