"""The GPUs that Vertex AI offers one to a machine."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    # Vertex AI's name for it, and a machine type that has exactly one.
    accelerator_type: str
    machine_type: str
    # Bytes that a program can use, which is a little less than the nominal size.
    memory: int
    native_bfloat16: bool = True
    oldest_cuda: str = "12.0"


_GIB = 2**30
# Smallest first.
GPUS = (
    Gpu("T4", "NVIDIA_TESLA_T4", "n1-standard-8", int(14.5 * _GIB), native_bfloat16=False),
    Gpu("L4", "NVIDIA_L4", "g2-standard-12", 22 * _GIB),
    Gpu("A100 40GB", "NVIDIA_TESLA_A100", "a2-highgpu-1g", 39 * _GIB),
    Gpu("A100 80GB", "NVIDIA_A100_80GB", "a2-ultragpu-1g", 79 * _GIB),
    Gpu("H100 80GB", "NVIDIA_H100_80GB", "a3-highgpu-1g", 79 * _GIB),
    Gpu("RTX PRO 6000", "NVIDIA_RTX_PRO_6000", "g4-standard-48", 94 * _GIB, oldest_cuda="12.8"),
)
