"""Time Marula beside vLLM on one GPU, through the OpenAI API of each. docs/bench.md describes the set-ups.

scripts/bench/run gpu --vllm ~/vllm/bin/vllm          every set-up
scripts/bench/run gpu moe awq --alone --rounds 1      Marula alone, on two set-ups
scripts/bench/run gpu --dry-run                       check this script on any machine, with a tiny model
"""

import argparse
import functools
import math
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import harness
import prepare
import torch
from comparison import Contenders, Pool, compare, with_release
from contenders import Served, Vllm
from workloads import Workload

_chat = Workload("", requests=256, clients=128, prompt_tokens=(50, 500), output_tokens=(50, 250))
_solo = Workload("", requests=2, clients=1, prompt_tokens=(100, 300), output_tokens=(100, 150))
_ADAPTERS = (16, 16, "all-linear")

WORKLOADS = {
    "solo": _solo,
    "chat16": replace(_chat, requests=32, clients=16),
    "chat128": _chat,
    # A random model's logits are flat, so only a low temperature gives the small nucleus of a trained one.
    "peaked128": replace(_chat, options={"temperature": 0.15, "top_p": 0.9}),
    "flat128": replace(_chat, options={"temperature": 0.7, "top_p": 0.9}),
    "rag": replace(_chat, requests=24, clients=16, prompt_tokens=(3000, 5000), output_tokens=(64, 128)),
    "long": replace(_solo, requests=1, prompt_tokens=(24000, 24000), output_tokens=(64, 64)),
    "lora-solo": replace(_solo, adapters=_ADAPTERS, options={"adapter": "lora0"}),
    "fleet": replace(_chat, prompt_tokens=(24, 200), adapters=_ADAPTERS, system_tokens=512),
}


@dataclass(frozen=True)
class Setup:
    shape: str
    workloads: str
    marula: tuple[str, ...] = ()
    vllm: tuple[str, ...] = ()
    checkpoint: Callable[[str], Path] = prepare.folder


SETUPS = {
    "8b": Setup("llama-8b", "solo chat16 chat128 peaked128 flat128 rag long"),
    "1b": Setup("llama-1b", "solo chat16 chat128 peaked128 flat128"),
    "lora": Setup("llama-8b", "lora-solo fleet"),
    "awq": Setup(
        "llama-8b",
        "solo chat16 chat128",
        ("--precision=float16",),
        ("--dtype=float16",),
        functools.partial(prepare.four_bit, method="awq"),
    ),
    "fp8": Setup("llama-8b", "solo chat128 rag", ("--quantization=fp8",), ("--quantization=fp8",)),
    "int8": Setup("llama-8b", "solo chat128 rag", ("--quantization=int8",), ("--quantization=fp8",)),
    "granite": Setup("granite-3b", "solo chat128"),
    "moe": Setup("qwen3-moe-8b", "solo chat128"),
    "hybrid": Setup("qwen3-next-2b", "solo chat128"),
}


def _contenders(setup: Setup, options: argparse.Namespace) -> Contenders:
    marula = Served((*setup.marula, *options.flag), "completions", setup.checkpoint)
    contenders = {"marula": marula}
    if not (options.alone or options.dry_run):
        # vLLM starts only if this share of the GPU is free, although the cache's own size overrides it.
        memory = ("--gpu-memory-utilization=0.3", f"--kv-cache-memory-bytes={options.kv_cache << 30}")
        flags = (*memory, "--max-num-seqs=256", *setup.vllm, *options.vllm_flag)
        contenders["vllm"] = Vllm(flags, checkpoint=setup.checkpoint, program=(options.vllm,))
    return with_release(contenders, options.release)


def _run(name: str, pool: Pool, options: argparse.Namespace) -> None:
    setup = SETUPS[name]
    for title in setup.workloads.split():
        if title not in options.workloads:
            continue
        requests = 2 if options.dry_run else math.ceil(WORKLOADS[title].requests * options.scale)
        model = f"random:{'tiny' if options.dry_run else setup.shape}"
        workload = replace(WORKLOADS[title], requests=requests, model=model)
        # A whole round warms up, so that each server has met every size of batch.
        results = compare(workload, _contenders(setup, options), pool, options.rounds, warm_up=workload)
        harness.report(f"gpu-{name}-{title}", results, workload.by, options.json)


def _arguments() -> argparse.Namespace:
    parser = harness.parser(__doc__)
    add = parser.add_argument
    add("setups", nargs="*", metavar="SETUP", help=f"default: all of {', '.join(SETUPS)}")
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS), help="keep only these")
    add("--vllm", default="vllm", metavar="PROGRAM", help="vLLM's command, in an environment of its own")
    add("--alone", action="store_true", help="leave out vLLM")
    add("--kv-cache", type=int, default=12, metavar="GIB", help="for each server (default: 12)")
    add("--flag", action="append", default=[], help="for marula serve: --flag=--backend=embedded")
    add("--vllm-flag", action="append", default=[], metavar="FLAG", help="for vllm serve")
    add("--dry-run", action="store_true", help="Marula alone, a tiny model, and two requests in one round")
    options = parser.parse_args()
    if unknown := set(options.setups) - SETUPS.keys():
        parser.error(f"unknown set-up {unknown.pop()!r}; choose from: {', '.join(SETUPS)}")
    if options.dry_run:
        options.rounds, options.kv_cache = 1, 1
    elif not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --dry-run needs none")
    elif not (options.alone or shutil.which(options.vllm)):
        parser.error(f"cannot find {options.vllm}; name vLLM's command with --vllm, or pass --alone")
    return options


def main() -> None:
    options, pool, failed = _arguments(), Pool(), []
    os.environ["MARULA_KV_CACHE_SIZE"] = str(options.kv_cache << 30)
    for name in options.setups or SETUPS:
        try:
            _run(name, pool, options)
        except RuntimeError as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            failed.append(name)
        finally:
            pool.keep([])
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
