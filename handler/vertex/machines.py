"""Which machine a model runs on: the smallest that holds it, or the given one if that does."""

import re
from dataclasses import dataclass

from ..errors import UsageError
from ..messages import Json
from ..storage.progress import format_size
from ..weights.gpus import GPUS, Gpu
from .bundle import Bundle

# By accelerator: more machine types than the GPU table's own, and how many GPUs each has.
_MORE_MACHINES = {
    "NVIDIA_TESLA_T4": {f"n1-{kind}-{cores}": 1 for kind in ("standard", "highmem") for cores in (4, 8, 16)},
    "NVIDIA_L4": {f"g2-standard-{cores}": 1 for cores in (4, 8, 16, 32)}
    | {"g2-standard-24": 2, "g2-standard-48": 4, "g2-standard-96": 8},
    "NVIDIA_TESLA_A100": {f"a2-highgpu-{count}g": count for count in (2, 4, 8)},
    "NVIDIA_A100_80GB": {f"a2-ultragpu-{count}g": count for count in (2, 4, 8)},
    "NVIDIA_H100_80GB": {f"a3-highgpu-{count}g": count for count in (2, 4, 8)},
    "NVIDIA_RTX_PRO_6000": {f"g4-standard-{48 * count}": count for count in (2, 4, 8)},
}
_CPU_MACHINES = ("n2-standard-8", "n2-highmem-8", "n2-highmem-16", "n2-highmem-32", "n2-highmem-64")
_CPU_MACHINE = re.compile(r"(e2|n1|n2|n2d|c2|c2d|c3)-(standard|highmem|highcpu)-([1-9][0-9]*)")
_GB_PER_CORE = {"standard": 4.0, "highmem": 8, "highcpu": 1, "c2d-highcpu": 2, "c3-highcpu": 2}
_GB_PER_CORE |= {"n1-standard": 3.75, "n1-highmem": 6.5, "n1-highcpu": 0.9}
# What the system, Java and the libraries take of a machine's memory.
_SYSTEM_BYTES = 2 * 2**30
# Layers do not divide evenly over several GPUs.
_SPREAD_SHARE = 0.85


@dataclass(frozen=True)
class Machine:
    type: str
    # The bytes that the model can use.
    memory: int
    gpu: Gpu | None = None
    gpu_count: int = 0

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    @property
    def resource(self) -> Json:
        gpu = self.gpu and {"acceleratorType": self.gpu.accelerator_type, "acceleratorCount": self.gpu_count}
        return {"machineType": self.type} | (gpu or {})

    def __str__(self) -> str:
        return f"{self.type} with {self.gpu_count} x {self.gpu.name}" if self.gpu else self.type


def memory_needed(bundle: Bundle, machine: Machine) -> int:
    precision = bundle.precision
    if precision == "auto":
        halved = machine.gpu and (machine.gpu.native_bfloat16 or bundle.facts.dtype == "float16")
        precision = "float16" if halved else "float32"
    return bundle.facts.memory(precision, bundle.quantization) + bundle.adapter_bytes


def choose_machine(
    bundle: Bundle, device: str | None = None, machine_type: str | None = None, gpu: str | None = None
) -> Machine:
    candidates = _candidates(device, machine_type and machine_type.lower(), _gpu_named(gpu) if gpu else None)
    # A diffusion pipeline runs on one GPU.
    usable = [each for each in candidates if each.gpu_count < 2 or bundle.facts.structure != "diffusion"]
    if not usable:
        raise UsageError(f"a diffusion model uses only one GPU of {candidates[0]}; choose a machine with one")
    for machine in usable:
        if machine.gpu and not machine.gpu.native_bfloat16 and bundle.precision == "bfloat16":
            raise UsageError(f"a {machine.gpu.name} has no bfloat16; use --precision float16, or --gpu l4")
        if memory_needed(bundle, machine) <= machine.memory:
            return machine
    largest = max(usable, key=lambda each: each.memory)
    raise UsageError(
        f"the model needs about {format_size(memory_needed(bundle, largest))}, and {largest} can give "
        f"{format_size(largest.memory)}. Choose a larger machine, a 16-bit --precision or a --quantization"
    )


def _candidates(device: str | None, machine_type: str | None, gpu: Gpu | None) -> list[Machine]:
    """Cheapest first."""
    if device == "cpu" and gpu:
        raise UsageError("--gpu contradicts --device cpu")
    cpu_type = _CPU_MACHINE.fullmatch(machine_type or "")
    if not gpu and (device == "cpu" or (cpu_type and device is None)):
        return [_cpu_machine(each) for each in ([machine_type] if machine_type else _CPU_MACHINES)]
    machines = [machine for each in ([gpu] if gpu else GPUS) for machine in _machines_with(each)]
    if machine_type:
        if named := [each for each in machines if each.type == machine_type]:
            return named[:1]
        choices = ", ".join(dict.fromkeys(each.type for each in machines))
        raise UsageError(
            f"{machine_type} is no machine type with {gpu.name if gpu else 'a GPU'}; choose from: {choices}"
        )
    if gpu:
        return machines
    # A T4 has no bfloat16 and runs few fast kernels, so it is taken only when it is asked for.
    modern = [each for each in machines if each.gpu and each.gpu.native_bfloat16]
    return sorted(modern, key=lambda each: each.gpu_count)


def _machines_with(gpu: Gpu) -> list[Machine]:
    counts = {gpu.machine_type: 1} | _MORE_MACHINES.get(gpu.accelerator_type, {})
    return [
        Machine(name, gpu.memory if count == 1 else int(count * gpu.memory * _SPREAD_SHARE), gpu, count)
        for name, count in counts.items()
    ]


def _cpu_machine(name: str) -> Machine:
    parts = _CPU_MACHINE.fullmatch(name)
    if not parts:
        raise UsageError(f"{name} is no machine type of Vertex AI without a GPU; one is {_CPU_MACHINES[0]}")
    series, kind, cores = parts.groups()
    gigabytes = _GB_PER_CORE.get(f"{series}-{kind}", _GB_PER_CORE[kind]) * int(cores)
    return Machine(name, max(0, int(gigabytes * 2**30) - _SYSTEM_BYTES))


def _gpu_named(name: str) -> Gpu:
    """By its short name, or as Vertex AI and gcloud spell it."""

    def plain(text: str) -> str:
        return re.sub(r"[ _]", "-", text.strip().lower())

    for gpu in GPUS:
        if plain(name) in (plain(gpu.name), plain(gpu.accelerator_type)):
            return gpu
    raise UsageError(f"unknown GPU {name!r}; choose from: {', '.join(plain(gpu.name) for gpu in GPUS)}")
