"""Choosing how a model that writes text is run: the fastest way that answers as the plain model does."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..adapters.bank import AdapterBank
from ..devices import made_current, return_memory
from ..kernels import portable
from ..kernels.backends import native_backend
from ..kernels.interface import KernelBackend
from ..models.check import Unsupported, first_working
from ..models.context_length import context_length, seq2seq_length
from ..models.paged_model import PagedModel
from ..models.paged_seq2seq import PagedSeq2Seq
from ..models.parts.rope import LengthScaling
from ..settings import Settings
from .cuda_graphs import CudaGraphs, GraphShape, padding_step
from .generate_engine import GenerateEngine, leave_sampling_to_marula
from .image_encoder import CACHE_BYTES
from .paged_engine import PagedEngine
from .runner import ModelRunner
from .sampling import Draw, SamplingParams, sample, warm_up
from .scheduler import MAX_SCORED_ROWS
from .sequence import Engine
from .sizing import Sizes, choose_sizes, step_limits
from .solo_engine import SoloEngine
from .trial import Trial, trial_layout

log = logging.getLogger(__name__)

# The ranks of the LoRAs that may come from the adapter root and find their CUDA graphs ready.
_ROOT_RANKS = (16, 32, 64, 128)


@torch.inference_mode()
def build_engine(
    model: Any, bank: AdapterBank, settings: Settings, sequences: int, quantization: str | None
) -> Engine:
    """The model belongs to the engine from here on."""
    config, is_seq2seq = model.config.get_text_config(decoder=True), model.config.is_encoder_decoder
    if is_seq2seq:
        context = max(
            seq2seq_length(model.config, side, settings.max_model_len) for side in ("encoder", "decoder")
        )
    else:
        context = context_length(config, settings.max_model_len)
        leave_sampling_to_marula(model)
    # Only transformers' eager attention applies a soft cap.
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    reasons: list[str] = []
    kind = PagedSeq2Seq if is_seq2seq else PagedModel
    trace = first_working([partial(kind.trace, model)], reasons)
    trial = Trial(model, trace, context, exact=model.dtype == torch.float32 and not quantization)
    paged = (
        _fastest_model(partial(kind, model, trace, bank), model.device, settings, trial, reasons)
        if trace
        else None
    )
    # On several GPUs too, the logits come back to the first. `generate` widens them.
    logit_type = paged.kernels.activation_type(model.dtype) if paged else torch.float32
    warm_up(model.device, config.vocab_size, logit_type)
    if not paged:
        log.warning("Running through transformers' generate, which is slower, because %s", reasons[-1])
        if is_seq2seq:
            return SoloEngine(model, bank, context, reasons[-1])
        # transformers scales RoPE by the longest row of a batch.
        scaling = LengthScaling.of(config)
        batches = not (scaling and context > scaling.threshold) and first_working([trial.check_padding], [])
        interleaves = first_working([trial.check_interleaving], [])
        return GenerateEngine(model, bank, context, bool(batches), bool(interleaves), reasons[-1])

    workspace = _peak_step_bytes(paged, sequences) + _tower_bytes(paged, context)
    sizes = choose_sizes(
        paged, context, sequences, settings.kv_cache_size, settings.speculation and not is_seq2seq, workspace
    )
    runner = ModelRunner(paged, sizes.cache)
    if uses_cuda_graphs(paged):
        runner.graphs = first_working([partial(_capture_graphs, runner, sizes, settings, trial)], reasons)
    reason = "; ".join(dict.fromkeys(reasons)) or None
    if reason:
        log.warning("The paged engine runs in a slower way than this device allows, because %s", reason)
    log.info(
        "Running on the paged engine%s; context %d tokens, KV cache up to %.2f GB",
        " with CUDA graphs" if runner.graphs else "",
        sizes.cache.context_length,
        sizes.cache_bytes / 1e9,
    )
    return PagedEngine(runner, bank, sizes, reason)


def uses_cuda_graphs(model: PagedModel) -> bool:
    return model.devices[0].type == "cuda" and model.kernels is not portable


def _fastest_model(
    make: Callable[..., PagedModel],
    device: torch.device,
    settings: Settings,
    trial: Trial,
    reasons: list[str],
) -> PagedModel | None:
    slots = len(settings.named_adapters) + settings.max_loaded_adapters + 1

    def checked(kernels: KernelBackend, fuse: bool) -> PagedModel:
        paged = make(kernels, slots, fuse)
        try:
            paged.install()
            trial.check(ModelRunner(paged, trial_layout(paged)))
        except Exception:
            paged.uninstall()
            raise
        return paged

    native = first_working([partial(native_backend, device)], reasons)
    ways = [
        partial(checked, each, fuse) for each in filter(None, (native, portable)) for fuse in (True, False)
    ]
    return first_working(ways, reasons)


def _peak_step_bytes(model: PagedModel, sequences: int) -> int:
    """What a GPU needs for the largest step and for sampling from it, beyond the weights and the cache."""
    device = model.devices[0]
    if device.type != "cuda":
        return 0
    runner, rows = ModelRunner(model, trial_layout(model)), step_limits(device)[1] + sequences
    step = padding_step(model, GraphShape(rows, prefill=True, lora_rank=0), sequences + MAX_SCORED_ROWS)
    before = [torch.cuda.memory_allocated(each) for each in model.devices]
    for each in model.devices:
        torch.cuda.reset_peak_memory_stats(each)
    with made_current(device):
        logits = runner.run_eagerly(step, 0)
        costliest = SamplingParams(temperature=1, top_p=0.9, repetition_penalty=1.1, logprobs=1)
        sample(logits, [Draw(costliest, [0], 0)] * len(logits))
    peak = max(
        torch.cuda.max_memory_allocated(each) - used for each, used in zip(model.devices, before, strict=True)
    )
    # The graphs' pool holds a step's worth of its own.
    return 2 * peak


def _tower_bytes(model: PagedModel, context: int) -> int:
    """What a GPU needs for the vision tower's work, and for the encoder cache."""
    on_gpu = model.devices[0].type == "cuda"
    return model.vision.workspace_bytes(context) + CACHE_BYTES if model.vision and on_gpu else 0


def _capture_graphs(runner: ModelRunner, sizes: Sizes, settings: Settings, trial: Trial) -> CudaGraphs:
    if len(runner.model.devices) > 1:
        raise Unsupported("a CUDA graph cannot span the GPUs that the model is spread over")
    # The graphs' pool can use none of what the allocator has cached, and a capture cannot free it.
    return_memory(runner.device)
    sequences = sizes.cache.sequences
    graphs = CudaGraphs(
        runner.model, sizes.max_batched_tokens + sequences, max(sequences, sizes.speculation_budget)
    )
    if sizes.cache.context_length >= trial_layout(runner.model).context_length:
        runner.graphs = graphs
        trial.check(runner, with_lora=False)
    if settings.adapter_root:
        for projection in runner.model.projections.all:
            projection.has_lora = True
        graphs.cover_adapters(_ROOT_RANKS)
    return graphs
