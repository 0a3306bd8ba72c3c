"""Marula in each of its set-ups, and its peers."""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import prepare
from harness import MARULA, Server, listening, peak_mb
from random_models import is_random
from workloads import Workload

from marula.bench.figures import Figures, Sample, summarize

Instances = list[dict[str, Any]]
# Contenders with the same command share one process.
Command = tuple[str, ...]


def _adapters(workload: Workload) -> list[Path]:
    return prepare.adapters(workload.model, *workload.adapters) if workload.adapters else []


@dataclass(frozen=True)
class Served:
    """Marula, timed over HTTP. `api` is stream or plain for the predict route, or an OpenAI route's name."""

    flags: tuple[str, ...] = ()
    api: str = "stream"
    checkpoint: Callable[[str], Path] = prepare.folder
    program: Command = MARULA

    def command(self, workload: Workload) -> Command:
        adapters = [f"--adapter={path.name}={path}" for path in _adapters(workload)]
        model = str(self.checkpoint(workload.model))
        # A random model repeats itself, which would make every draft right.
        settings = ("env", "MARULA_SPECULATION=false") if is_random(workload.model) else ()
        return (*settings, *self.program, "serve", model, "--backend=torchserve", *self.flags, *adapters)

    start = staticmethod(listening)

    def measure(self, server: Server, workload: Workload, instances: Instances) -> Figures:
        if workload.in_one_request:
            return server.load([{"instances": instances}], clients=1)
        if self.api in ("stream", "plain"):
            parameters = {"stream": self.api == "stream"}
            bodies = [{"instances": [each], "parameters": parameters} for each in instances]
            return server.load(bodies, workload.clients)
        bodies = [each | {"stream": True, "stream_options": {"include_usage": True}} for each in instances]
        for body in bodies:
            if "adapter" in body:
                body["model"] = body.pop("adapter")
            if self.api == "chat/completions":
                # The server applies the template, and adds the model's default system prompt with it.
                asked = body.pop("prompt").partition("user\n")[2].partition("<|im_end|>")[0]
                body["messages"] = [{"role": "user", "content": asked}]
        return server.load(bodies, workload.clients, f"/v1/{self.api}")


@dataclass(frozen=True, kw_only=True)
class LlamaCpp(Served):
    gguf: Path
    api: str = "completions"

    def command(self, workload: Workload) -> Command:
        slots = ("--parallel", str(workload.clients), "--ctx-size", str(1024 * workload.clients))
        return (*self.program, "--model", str(self.gguf), "--host", "127.0.0.1", *slots)


@dataclass(frozen=True)
class Vllm(Served):
    api: str = "completions"

    def command(self, workload: Workload) -> Command:
        command = (*self.program, "serve", str(self.checkpoint(workload.model)), "--host", "127.0.0.1")
        if workload.adapters:
            count, rank, _ = workload.adapters
            command += ("--enable-lora", "--max-loras", str(count), "--max-lora-rank", str(rank))
            command += ("--lora-modules", *(f"{path.name}={path}" for path in _adapters(workload)))
        return command + self.flags


@dataclass(frozen=True)
class Budget(Served):
    """The memory that serving cannot do without: an idle worker, the weights as they are on disk, and a
    16-bit KV cache for the longest requests in flight together."""

    checkpoint: Callable[[str], Path] = prepare.weightless

    def measure(self, server: Server, workload: Workload, instances: Instances) -> Figures:
        folder = prepare.folder(workload.model)
        config = json.loads((folder / "config.json").read_bytes())
        width = config["hidden_size"] // config["num_attention_heads"] * config["num_key_value_heads"]
        tokens = min(workload.clients, len(instances)) * (
            workload.prompt_tokens[1] + workload.output_tokens[1]
        )
        parts = {
            "idle_mb": peak_mb(server.pid),
            "weights_mb": sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6,
            "kv_mb": tokens * config["num_hidden_layers"] * 2 * width * 2 / 1e6,
        }
        return parts | {"peak_mb": sum(parts.values())}


@dataclass
class _Process:
    popen: subprocess.Popen[str]
    start_s: float = 0

    def run(self, instances: Instances, clients: int) -> list[Sample]:
        assert self.popen.stdin and self.popen.stdout
        print(json.dumps({"instances": instances, "clients": clients}), file=self.popen.stdin, flush=True)
        if not (reply := self.popen.stdout.readline()):
            raise RuntimeError(f"{Path(self.popen.args[1]).name} exited with {self.popen.wait()}")
        return [Sample(**fields) for fields in json.loads(reply)]


@dataclass(frozen=True)
class Peer:
    """A library, timed inside its own process. It is spared HTTP."""

    options: dict[str, Any] = field(default_factory=dict)
    # Which export OpenVINO runs. None is transformers, in the release that Marula itself has.
    openvino: str | None = None

    def command(self, workload: Workload) -> Command:
        python, script, model = Path(sys.executable), "peer_transformers.py", prepare.folder(workload.model)
        if self.openvino:
            python, script = prepare.openvino_python(), "peer_openvino.py"
            model = prepare.openvino_model(workload.model, self.openvino)
        files = {"model": str(model), "adapters": list(map(str, _adapters(workload)))}
        return (str(python), str(Path(__file__).with_name(script)), json.dumps(files | self.options))

    @staticmethod
    @contextlib.contextmanager
    def start(command: Command) -> Iterator[_Process]:
        started = time.perf_counter()
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as popen:
            try:
                process = _Process(popen)
                process.run([{"prompt": "Hello", "max_tokens": 1, "temperature": 0}], clients=1)
                process.start_s = time.perf_counter() - started
                yield process
            finally:
                popen.terminate()

    def measure(self, process: _Process, workload: Workload, instances: Instances) -> Figures:
        figures = summarize(process.run(instances, workload.clients))
        return figures | {"start_s": process.start_s, "peak_mb": peak_mb(process.popen.pid)}


CONTENDERS: dict[str, Served | Peer] = {
    "marula": Served(),
    "marula-bf16": Served(("--precision=bfloat16",)),
    "marula-float32": Served(("--precision=float32",)),
    "marula-embedded": Served(("--backend=embedded",)),
    "marula-int8": Served(("--quantization=int8",)),
    "marula-8bit": Served(("--quantization=8bit",)),
    "marula-4bit": Served(("--quantization=4bit",)),
    "marula-awq": Served(checkpoint=lambda model: prepare.four_bit(model, "awq")),
    "marula-gptq": Served(checkpoint=lambda model: prepare.four_bit(model, "gptq")),
    "marula-plain": Served(api="plain"),
    "marula-completions": Served(api="completions"),
    "marula-chat": Served(api="chat/completions"),
    "marula-llama": Served(checkpoint=lambda _: prepare.folder("random:llama-135m")),
    "budget": Budget(),
    # With adapters, `generate` runs PEFT's mixed batches.
    "generate": Peer({"way": "generate"}),
    "generate-bf16": Peer({"way": "generate", "precision": "bfloat16"}),
    "generate-float32": Peer({"way": "generate", "precision": "float32"}),
    "generate-8bit": Peer({"way": "generate", "precision": "8bit"}),
    "generate-4bit": Peer({"way": "generate", "precision": "4bit"}),
    "continuous": Peer({"way": "continuous"}),
    "garden": Peer({"way": "garden", "precision": "float16"}),
    "openvino": Peer({"way": "continuous"}, "fp16"),
    "openvino-stateful": Peer({"way": "stateful"}, "fp16"),
    "openvino-lookup": Peer({"way": "lookup"}, "fp16"),
    "openvino-int8": Peer({"way": "continuous"}, "int8"),
}
