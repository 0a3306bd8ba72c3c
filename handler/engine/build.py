"""Choosing how a model is run: the fastest way that answers as the plain model does."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..adapters.bank import AdapterBank
from ..errors import MarulaError, ModelError
from ..kernels import portable
from ..kernels.backends import native_backend
from ..settings import Settings
from .checks import CHECK_BLOCKS, ExpectedLogits
from .cuda_graphs import Graphs
from .fused_model import FusedModel
from .generate_engine import GenerateEngine, leave_choices_to_marula
from .paged_engine import PagedEngine
from .paged_model import PagedModel, Unsupported
from .runner import ModelRunner
from .sequence import Engine
from .sizing import Sizes, choose_sizes

log = logging.getLogger(__name__)
Result = TypeVar("Result")

_CONTEXT_KEYS = ("max_position_embeddings", "max_seq_len", "max_sequence_length", "seq_length")
# For models that state no limit, such as BLOOM and Mamba.
_USUAL_CONTEXT = 8192


@torch.inference_mode()
def build_engine(
    model: Any, bank: AdapterBank, settings: Settings, sequences: int, quantization: str | None = None
) -> Engine:
    """The model belongs to the engine from here on."""
    config = model.config.get_text_config()
    context = _context_length(config, settings.max_model_len)
    leave_choices_to_marula(model)
    # Only transformers' eager attention applies a soft cap.
    if getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    plain_attention, reference = model.config._attn_implementation, ExpectedLogits(model, quantization)
    reasons: list[str] = []
    switches_rotation = context > _long_rope_threshold(config)
    if switches_rotation:
        reasons.append(f"its rotary positions change beyond {_long_rope_threshold(config)} tokens")
    runner = None if switches_rotation else _fastest_runner(model, bank, settings, reference, reasons)
    if runner is None:
        model.set_attn_implementation(plain_attention)
        log.info("Running through transformers' generate, because %s", reasons[-1])
        return GenerateEngine(
            model, bank, context, not switches_rotation and reference.survives_padding(model)
        )

    sizes = choose_sizes(runner.paged, context, sequences, settings.kv_cache_size, settings.speculation)
    runner.allocate(sizes.blocks)
    if runner.fused and model.device.type == "cuda":
        _attempt(lambda: _add_graphs(runner, sizes, sequences, reference), reasons)
    path = "CUDA graphs" if runner.graphs else "fused layers" if runner.fused else "transformers' layers"
    log.info(
        "Running on the engine with %s%s; context %d tokens, KV cache up to %.2f GB",
        path,
        f" ({'; '.join(reasons)})" if reasons else "",
        sizes.context_length,
        sizes.blocks * sizes.block_bytes / 1e9,
    )
    return PagedEngine(runner, bank, sizes)


def _attempt(build: Callable[[], Result], reasons: list[str]) -> Result | None:
    """A faster way may fail in any manner, such as Triton without a compiler: the slower one still serves."""
    try:
        return build()
    except (MarulaError, torch.OutOfMemoryError):
        raise
    except Unsupported as error:
        reasons.append(str(error))
    except Exception as error:
        log.debug("A faster way to run the model failed", exc_info=True)
        reasons.append(f"{type(error).__name__}: {str(error).partition(chr(10))[0]}")
    return None


def _fastest_runner(
    model: Any, bank: AdapterBank, settings: Settings, reference: ExpectedLogits, reasons: list[str]
) -> ModelRunner | None:
    def checked(runner: ModelRunner) -> ModelRunner:
        runner.allocate(CHECK_BLOCKS)
        reference.check_paged(runner)
        return runner

    native = _attempt(lambda: native_backend(model.device), reasons)
    runner = (
        _attempt(lambda: checked(ModelRunner(PagedModel(model, bank, native))), reasons) if native else None
    )
    if native is None or runner is None:
        return _attempt(lambda: checked(ModelRunner(PagedModel(model, bank, portable))), reasons)
    paged, slots = runner.paged, len(settings.named_adapters) + settings.max_loaded_adapters + 1
    fused = _attempt(
        lambda: checked(ModelRunner(paged, FusedModel(model, paged.layers, native, slots))), reasons
    )
    return fused or runner


def _add_graphs(runner: ModelRunner, sizes: Sizes, sequences: int, reference: ExpectedLogits) -> None:
    assert runner.fused
    if sizes.blocks >= CHECK_BLOCKS:
        graphs = Graphs(runner.fused, runner.device, sequences, sizes)
        reference.check_paged(ModelRunner(runner.paged, runner.fused, graphs))
        runner.graphs = graphs


def _context_length(config: Any, wanted: int | None) -> int:
    stated: int | None = next(
        (length for key in _CONTEXT_KEYS if (length := getattr(config, key, None))), None
    )
    rope = getattr(config, "rope_parameters", None) or {}
    if stated and rope.get("rope_type") == "yarn" and rope.get("factor"):
        stated = max(stated, int(rope["factor"] * rope.get("original_max_position_embeddings", stated)))
    if stated and wanted and wanted > stated:
        raise ModelError(f"max_model_len is {wanted}, but the model's context is {stated} tokens")
    return wanted or stated or _USUAL_CONTEXT


def _long_rope_threshold(config: Any) -> float:
    """LongRoPE rotates every token otherwise once a sequence passes this length, so nothing cached holds."""
    rope = getattr(config, "rope_parameters", None) or {}
    threshold: float = (
        rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else torch.inf
    )
    return threshold
