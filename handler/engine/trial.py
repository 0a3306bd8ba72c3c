"""The start-up check of the paged engine: prefill and decode, over several blocks and with a LoRA."""

import inspect
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..adapters.adapter import Edit, LowRank
from ..adapters.bank import Adapter
from ..kernels.device_gemm import unrounded_inputs
from ..kernels.interface import BLOCK
from ..kernels.linear import rounds_inputs
from ..models.check import drift_of, require_same
from ..models.paged_model import TRACED_TOKENS, PagedModel, float32_activations
from ..models.parts.projection import is_projection
from ..models.parts.trace import ModuleCall
from .cache_manager import CacheLayout
from .generate_engine import Generation
from .runner import ModelRunner
from .sampling import SamplingParams
from .sequence import Chunk, Sequence
from .sizing import reach_of

_SHORT = 3
# About one decoder layer's worth.
_ADAPTED_LAYERS = 8
_RANK = 2
# The relative error of rounding to bfloat16.
_ROUNDING = 2**-8
# How far rounding every GEMM's inputs to FP8 may move the logits.
_FP8_NOISE = 0.25


def trial_layout(model: PagedModel) -> CacheLayout:
    reaches = sorted({reach_of(model, layer) for layer in model.attention.layers.values()})
    state_slots = 2 if model.state_layers else 0
    return CacheLayout(2, 2 * BLOCK, dict.fromkeys(reaches, 3), 0, 2 * BLOCK, state_slots)


class Trial:
    """It must be made while the model is still plain. Without a trace, the short prompt has no LoRA."""

    def __init__(self, model: Any, trace: ModuleCall | None, context_length: int, exact: bool) -> None:
        self._model, self._exact, self._rounds_inputs = model, exact, rounds_inputs(model)
        self._long = max(_SHORT, min(BLOCK + 1, context_length - 1))
        vocabulary = min(model.get_input_embeddings().num_embeddings, 1000)
        # The lowest ids are special, and some models count positions otherwise after a padding token.
        self._tokens = [4 + 37 * index % (vocabulary - 4) for index in range(1, self._long + 2)]
        self._source = self._tokens[-5:] if model.config.is_encoder_decoder else []
        self._edits = _made_up_lora(trace, model.dtype) if trace else {}
        with unrounded_inputs(), ExitStack() as stack:
            if trace and model.device.type == "cpu":
                # As in the engine, so that less of the difference is the plain model's own rounding.
                stack.enter_context(float32_activations(model))
            long = self._last_logits(self._long + 1, 2 if exact else self._long)
            self._noise = 0 if exact or not trace else drift_of(self._logits_after_a_rounding(), long)
            for layer, edit in self._edits.items():
                stack.enter_context(
                    layer.register_forward_hook(lambda _, x, out, edit=edit: edit.apply(out, x[0]))
                )
            # [step, sequence, vocabulary]
            self._expected = torch.stack((long[-2:], self._last_logits(_SHORT + 1, 2)), 1)

    def _logits_after_a_rounding(self) -> Tensor:
        """Some models amplify rounding so much that two right ways of running them differ widely."""

        def nudge(module: Any, args: Any, embeddings: Tensor) -> Tensor:
            signs = torch.arange(embeddings.numel(), device=embeddings.device).sin().view_as(embeddings)
            return (embeddings * (1 + _ROUNDING * signs)).to(embeddings.dtype)

        with self._model.get_input_embeddings().register_forward_hook(nudge):
            return self._last_logits(self._long + 1, self._long)

    def _last_logits(self, length: int, rows: int) -> Tensor:
        ids = torch.tensor([self._tokens[:length]], device=self._model.device)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if self._source:
            inputs = {"input_ids": ids.new_tensor([self._source]), "decoder_input_ids": ids}
        elif "logits_to_keep" in inspect.signature(self._model.forward).parameters:
            inputs["logits_to_keep"] = rows
        logits: Tensor = self._model(**inputs).logits
        return logits[0, -rows:]

    @unrounded_inputs()
    def check(self, runner: ModelRunner, with_lora: bool = True) -> None:
        """Prefill of two prompts in one step, and then a decode step."""
        adapter, projections = Adapter("trial", Path(), self._edits), runner.model.projections
        pair = [
            Sequence(
                self._tokens[: self._long], 2, SamplingParams(), cache_salt=b"trial", source=self._source
            ),
            Sequence(self._tokens[:_SHORT], 2, SamplingParams(), adapter, source=self._source),
        ][: 1 + with_lora]
        projections.set_adapters([adapter] if with_lora else [])
        # A graph repeats what it captured, so its inputs are rounded even here.
        fp8_inputs = runner.graphs is not None and self._rounds_inputs
        noise = max(self._noise, _FP8_NOISE if fp8_inputs else 0)
        for sequence in pair:
            runner.cache.open(sequence)
        try:
            for expected in self._expected:
                chunks = [Chunk(sequence, sequence.uncomputed) for sequence in pair]
                for sequence in pair:
                    runner.cache.extend(sequence, len(sequence.tokens))
                require_same(runner(chunks), expected[: len(pair)], self._exact, noise)
                for chunk in chunks:
                    runner.cache.advance(chunk.sequence, chunk.count)
                    chunk.sequence.tokens = self._tokens[: chunk.sequence.computed + 1]
        finally:
            projections.clear()
            for sequence in pair:
                runner.cache.close(sequence)

    @unrounded_inputs()
    def check_padding(self) -> bool:
        """Whether `generate` gives a short prompt the same logits beside a long one as alone."""
        short = self._last_logits(_SHORT + 1, 1)[0]
        with closing(
            Generation(self._model, [self._tokens[: self._long], self._tokens[:_SHORT]], 2)
        ) as generation:
            generation.advance()
            logits = generation.advance([self._tokens[self._long], self._tokens[_SHORT]])
        require_same(logits, torch.stack((self._expected[1, 0], short)), self._exact)
        return True

    @unrounded_inputs()
    def check_interleaving(self) -> bool:
        """Whether two calls of `generate` can take turns. RecurrentGemma keeps its state in its modules."""
        prompts, logits = (self._tokens[:_SHORT], self._tokens[1 : _SHORT + 1]), []
        for running in (prompts[:1], prompts):
            with ExitStack() as stack:
                calls = [stack.enter_context(closing(Generation(self._model, [each], 2))) for each in running]
                for call in calls:
                    call.advance()
                logits.append(calls[0].advance([self._tokens[_SHORT]]))
        require_same(logits[1], logits[0], self._exact)
        return True


def _made_up_lora(trace: ModuleCall, dtype: torch.dtype) -> dict[Any, Edit]:
    """It changes the outputs of the first linear layers by about as much as they hold."""
    edits = {}
    for call in [call for call in trace.walk() if is_projection(call, TRACED_TOKENS, dtype)][
        :_ADAPTED_LAYERS
    ]:
        x, out = call.input.float(), call.output.float()
        a, b = (torch.arange(_RANK * each.shape[-1], device=out.device).sin() for each in (x, out))
        a, b = a.view(_RANK, -1), b.view(-1, _RANK)
        b *= 0.5 * out.norm() / (x.to(out.device) @ a.T @ b.T).norm().clamp(min=1e-6)
        own = torch.float32 if out.device.type == "cpu" else dtype
        edits[call.module] = Edit(low_rank=LowRank(a.to(own), b.to(own)))
    return edits
