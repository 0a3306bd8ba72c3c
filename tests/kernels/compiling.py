"""Compiles Triton kernels for a GPU that is not here, with the parameters that their launchers choose.

Each file in `launches` has a `launch(dtype, device)` that calls launchers on tensors without data.
`python -m tests.kernels.compiling` prints each launch's shared memory, and the kernels never reached.
It is a process of its own, because Triton cannot compile once its interpreter is on.
"""

import contextlib
import hashlib
import importlib
import json
import re
from pathlib import Path
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_key, get_cache_manager
from triton.runtime.jit import JITFunction, create_function_from_signature

import marula.kernels
from marula.kernels.cuda import launching
from marula.kernels.cuda.launching import DeviceLimits

CARDS = {
    "sm80": DeviceLimits((8, 0), 166_912, 108),  # A100
    "sm89": DeviceLimits((8, 9), 101_376, 58),  # L4
    "sm90": DeviceLimits((9, 0), 232_448, 132),  # H100
    "sm120": DeviceLimits((12, 0), 101_376, 188),  # RTX PRO 6000
}


class Compiler:
    def __init__(self, card):
        self.limits = CARDS[card]
        self.target = GPUTarget("cuda", int(card.removeprefix("sm")), 32)
        self.backend = make_backend(self.target)
        self.launches = {}
        self.functions = set()

    @contextlib.contextmanager
    def recording(self):
        def record(kernel, *arguments, grid, warmup, **keywords):
            bind = create_function_from_signature(kernel.signature, kernel.params, self.backend)
            options, *specialized = kernel._pack_args(self.backend, keywords, *bind(*arguments, **keywords))
            source = ASTSource(kernel, *specialized)
            self.launches[source.hash(), options.hash()] = source, options

        with (
            mock.patch.object(JITFunction, "run", record),
            mock.patch.object(launching, "_read_limits", lambda device: self.limits),
        ):
            yield

    def shared_memory(self, source, options):
        """Remembered in Triton's own cache, until the kernel, Triton or this file changes."""
        key = get_cache_key(source, self.backend, options, {}).encode() + Path(__file__).read_bytes()
        cache = get_cache_manager(hashlib.sha256(key).hexdigest())
        file = cache.get_file("layout.json") or cache.put(
            json.dumps(self.lay_out(source, options)), "layout.json"
        )
        size, functions = json.loads(Path(file).read_text())
        self.functions.update(functions)
        return size

    def lay_out(self, source, options):
        """The shared memory and the functions used. Triton's later passes would take far longer."""
        context, backend, stages = ir.context(), self.backend, {}
        ir.load_dialects(context)
        backend.load_dialects(context)
        module = source.make_ir(
            self.target,
            options,
            backend.get_codegen_implementation(options),
            backend.get_module_map(),
            context,
        )
        # A helper is named in full, followed by its arguments' types.
        functions = [name_of(source.fn), *re.findall(r'tt\.func private @"?(marula[\w.]+?)__', str(module))]
        backend.add_stages(stages, options, source.language)
        module = stages["ttgir"](stages["ttir"](module, {}), {})
        manager, arch = ir.pass_manager(context), self.target.arch
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        passes.convert.add_scf_to_cf(manager)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(
            manager, arch, get_ptx_version_from_options(options, arch)
        )
        manager.run(module, "allocate")
        return module.get_int_attr("ttg.shared"), functions

    def compile(self, source, options):
        return triton.compile(source, self.target, vars(options))


def name_of(kernel):
    return f"{kernel.fn.__module__}.{kernel.fn.__qualname__}"


def describe(source, options):
    constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
    shown = [f"{name}={value}" for name, value in constants.items() if value is not None]
    first_type = next(iter(source.signature.values()))
    return " ".join(
        [name_of(source.fn), first_type, *shown, f"warps={options.num_warps} stages={options.num_stages}"]
    )


def all_kernels():
    root = Path(marula.kernels.__file__).parents[1]
    for file in root.rglob("*.py"):
        if "@triton.jit" in file.read_text():
            module = importlib.import_module(
                ".".join(["marula", *file.relative_to(root).with_suffix("").parts])
            )
            yield from (name_of(each) for each in vars(module).values() if isinstance(each, JITFunction))


def record_launches(card, pattern="[!_]*"):
    compiler = Compiler(card)
    with compiler.recording():
        for file in sorted(Path(__file__).with_name("launches").glob(f"{pattern}.py")):
            for dtype in (torch.bfloat16, torch.float16, torch.float32):
                importlib.import_module(f"tests.kernels.launches.{file.stem}").launch(
                    dtype, torch.device("meta")
                )
    return compiler


def report():
    shared_memory, functions = {}, set()
    for card in CARDS:
        compiler = record_launches(card)
        shared_memory[card] = [
            (describe(*launch), compiler.shared_memory(*launch)) for launch in compiler.launches.values()
        ]
        functions |= compiler.functions
    compiler = record_launches("sm90", "[ar]*")
    # The chunked delta rule has a scan, which only Triton's later passes can fail on.
    samples = [
        next(each for each in compiler.launches.values() if re.search(pattern, describe(*each)))
        for pattern in (r"\.attend ", r"\.recur .* LEVELS=[1-9]")
    ]
    return {
        "shared_memory": shared_memory,
        "limits": {card: limits.shared_memory for card, limits in CARDS.items()},
        "unreached": sorted(set(all_kernels()) - functions),
        "samples": [
            (compiler.lay_out(*each)[0], compiler.compile(*each).metadata.shared) for each in samples
        ],
    }


if __name__ == "__main__":
    print(json.dumps(report()))
