"""Run the GPU tests, then time random models of Llama's 1B and 8B shapes. Nothing is downloaded.

chat has 128 clients, beside transformers' continuous batching. solo has one, beside the rate at which this
GPU can read the weights. Speculation is off, because a random model repeats itself.
"""

import argparse
import contextlib
import functools
import json
import random
import subprocess
import sys
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import harness
import torch
import transformers
from contenders import Peer, Served
from tokenizers import Tokenizer, models, pre_tokenizers
from workloads import Workload

from marula.bench.figures import Figures

ROOT = Path(__file__).parents[2]
TESTS = ("tests/kernels/test_triton.py", "tests/engine", "tests/quantization/test_gpu.py")
VOCABULARY = 128256
SHAPES = {
    "1b": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
# The peer needs the rest of the GPU.
SETTINGS = {"MARULA_SPECULATION": "false", "MARULA_KV_CACHE_SIZE": "8GB"}


def random_llama(shape: str) -> Path:
    """A bfloat16 model whose words are w0, w1 and so on. It is kept for the next run."""
    folder = harness.CACHE / f"random-llama-{shape}"
    if not (folder / "tokenizer.json").exists():
        sizes = {"vocab_size": VOCABULARY, "num_attention_heads": 32, "num_key_value_heads": 8}
        config = transformers.LlamaConfig(**SHAPES[shape], **sizes, max_position_embeddings=8192)
        with torch.device("cuda"):
            transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
                folder
            )
        torch.cuda.empty_cache()
        words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)
    return folder


class RandomWords(Workload):
    def _text(self, draw: random.Random, tokens: int) -> str:
        return " ".join(f"w{draw.randrange(3, VOCABULARY)}" for _ in range(tokens))


def bandwidth_limit(folder: Path, _round: int) -> Figures:
    """Tokens a second, if a token cost only reading each weight once at the rate of a large copy."""
    config = json.loads((folder / "config.json").read_bytes())
    table = 0 if config["tie_word_embeddings"] else 2 * VOCABULARY * config["hidden_size"]
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) - table
    source, target = torch.rand(2, 1 << 28, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(20):
        target.copy_(source)
    end.record()
    end.synchronize()
    return {"tokens_per_s": 40 * source.nbytes / (start.elapsed_time(end) / 1000) / weights}


def benchmark(shape: str, options: argparse.Namespace) -> None:
    folder = random_llama(shape)
    chat = RandomWords("", str(folder), requests=round(512 * options.scale), clients=128)
    solo = replace(chat, requests=max(2, round(16 * options.scale)), clients=1)
    flags = [folder, "--backend", options.backend, *options.flag]

    def turn(contender: Served | Peer, process: Any, workload: Workload, _round: int) -> Figures:
        return contender.measure(process, workload, workload.instances(uuid.uuid4().hex))

    with harness.serve(*flags, env=SETTINGS) as server, contextlib.ExitStack() as stack:
        ways: dict[str, tuple[Served | Peer, Any]] = {
            "marula": (Served(), server),
            "marula-plain": (Served(api="plain"), server),
        }
        if not options.alone:
            peer = Peer({"way": "continuous", "cuda_graphs": not options.no_peer_graphs})
            ways["continuous"] = (peer, stack.enter_context(peer.start(peer.command(chat))))
        for name, workload in (("chat", chat), ("solo", solo)):
            turns = {way: functools.partial(turn, *each, workload) for way, each in ways.items()}
            for warm_up in turns.values():
                warm_up(0)
            if workload is solo:
                turns["bandwidth limit"] = functools.partial(bandwidth_limit, folder)
            results = harness.take_turns(turns, options.rounds)
            harness.report(f"gpu-{shape}-{name}", results, "tokens_per_s", options.json)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--backend", default="auto")
    parser.add_argument(
        "--flag", action="append", default=[], help="for marula serve: --flag=--quantization=int8"
    )
    parser.add_argument("--alone", action="store_true", help="leave out the peer")
    parser.add_argument("--no-peer-graphs", action="store_true", help="run the peer without CUDA graphs")
    parser.add_argument("--no-tests", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("torch finds no CUDA device")
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "transformers", transformers.__version__)
    if not options.no_tests:
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-n", "4", *TESTS], cwd=ROOT, check=True)
    for shape in options.shapes:
        benchmark(shape, options)


if __name__ == "__main__":
    main()
