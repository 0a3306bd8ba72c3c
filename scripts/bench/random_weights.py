"""What the shard and pack benchmarks share: a model of any size, and a clean place for each turn."""

import json
import os
import random
import tempfile
from pathlib import Path

from harness import CACHE, timed

from marula.bench.figures import Figures
from marula.weights.header import Tensor, encode_header

_SHAPE = (4096, 2048)
_TENSOR_BYTES = 2 * _SHAPE[0] * _SHAPE[1]


def random_model(gibibytes: float) -> Path:
    """One safetensors file of random bfloat16 tensors, 16 MiB each. It is kept for the next run."""
    count = max(1, round(gibibytes * 2**30 / _TENSOR_BYTES))
    folder = CACHE / f"random-{count}-tensors"
    if not (folder / "tokenizer.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        names = [f"model.layers.{layer}.mlp.up_proj.weight" for layer in range(count)]
        tensors = [Tensor(name, "BF16", _SHAPE, "", 0, _TENSOR_BYTES) for name in sorted(names)]
        noise = random.Random(0).randbytes(_TENSOR_BYTES + count)
        with (folder / "model.safetensors").open("wb") as file:
            file.write(encode_header(tensors, {"format": "pt"}))
            for shift in range(count):
                file.write(noise[shift : shift + _TENSOR_BYTES])
        config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
        (folder / "config.json").write_text(json.dumps(config))
        (folder / "tokenizer.json").write_text("{}")
    return folder


def timed_in_new_folder(command: list[object], _round: int) -> Figures:
    """Time a command in a folder that also takes its temporary files."""
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        # Or this turn would pay for writing out what the last one left.
        os.sync()
        return timed(command, cwd=folder, env=os.environ | {"TMPDIR": folder})
