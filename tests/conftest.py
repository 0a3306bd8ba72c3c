import json
import os
import platform
import shutil

import pytest
from hypothesis import HealthCheck, settings

# Set before any client is imported, and inherited by every server that a test starts.
os.environ |= {
    "NO_GCE_CHECK": "true",
    # A closed loopback port: the storage client then stays anonymous, and on this machine.
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
# Test processes share the cores, and OpenMP threads that spin for one another crawl.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Then `auto` is float32 on every x86 machine, which the exact comparisons need.
if platform.machine() == "x86_64":
    os.environ.setdefault("ATEN_CPU_CAPABILITY", "avx2")
# Triton reads this when it is first imported, which any library may cause.
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=HealthCheck,
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchserve") and not shutil.which("java") and not os.environ.get("CI"):
        pytest.skip("TorchServe needs Java")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["MARULA_CACHE_DIR"] = str(tmp_path_factory.mktemp("marula-cache"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template. Do not change its files."""
    from tests import tiny

    return tiny.causal_lm(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_llama, tmp_path_factory):
    """The folders of two LoRA adapters for `tiny_llama`, by name."""
    from tests import tiny

    root = tmp_path_factory.mktemp("tiny-adapters")
    return {
        "one": tiny.lora(tiny_llama, root / "one", seed=1),
        "two": tiny.lora(tiny_llama, root / "two", seed=2, r=8, target_modules=["q_proj", "v_proj"]),
    }


@pytest.fixture
def save_adapter():
    def save_adapter(folder, note, **config):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
        (folder / "adapter_model.safetensors").write_text(note)
        return str(folder)

    return save_adapter


@pytest.fixture
def fp8_tensor_cores(monkeypatch):
    """A CPU multiplies FP8 weights as an H100 does, after rounding the inputs."""
    import torch

    from marula.kernels import device_gemm
    from marula.torch_internals import fp8_mm

    def scaling_afterwards(x, x_scales, codes, scales, bias):
        # The meta device checks the arguments as CUDA does.
        fp8_mm(*(each if each is None else each.to("meta") for each in (x, x_scales, codes, scales, bias)))
        out = x.float() @ codes.float().T * x_scales * scales
        return (out if bias is None else out + bias).bfloat16()

    monkeypatch.setattr(device_gemm, "_has_fp8_tensor_cores", lambda device: True)
    # Earlier releases take a scale for each row only on CUDA.
    if torch.__version__ < "2.13":
        monkeypatch.setattr(device_gemm, "fp8_mm", scaling_afterwards)
