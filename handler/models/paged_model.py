"""transformers' own model on unpadded rows, with a paged cache and with its known parts made fast."""

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..adapters.bank import AdapterBank
from ..kernels.interface import KernelBackend
from ..kernels.linear import PackedLinear
from ..transformers_internals import forward_name
from .check import Unsupported
from .parts.attention import FusedAttention
from .parts.attention_variants import NormedAttention, ScaledQueryAttention
from .parts.base import Part, replaced
from .parts.context import ForwardContext, Route, StepTensors
from .parts.decoder_layer import DecoderLayer
from .parts.mlp import GatedMlp
from .parts.norm import RmsNorm
from .parts.paged_attention import PagedAttention, attend_with, redirected_attention
from .parts.projection import Projections
from .parts.recurrent import GatedDeltaNet, Recurrent, ShortConv
from .parts.rope import LengthScaledRope, LengthScaling, is_rotary_embedding
from .parts.trace import ModuleCall, Tracer
from .vision import VisionTower, takes_images

# A prime, so that the rows of a traced tensor are not mistaken for its heads.
TRACED_TOKENS = 5
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


def _traced_positions(model: Any) -> Tensor:
    """They span the context, since what depends on the position may be near 1 at its start."""
    config = model.config.get_text_config()
    scaling = LengthScaling.of(config)
    length = scaling.threshold if scaling else getattr(config, "max_position_embeddings", None)
    return torch.linspace(1, (length or 2 * TRACED_TOKENS) - 1, TRACED_TOKENS, device=model.device).long()


def _decode(model: Any, tokens: Tensor, position_ids: Tensor) -> Tensor:
    positions = position_ids.long() if len(position_ids) == 1 else position_ids[:, None].long()
    logits: Tensor = model(input_ids=tokens.long()[None], position_ids=positions, use_cache=False).logits
    return logits[0]


def _attending_with(attend: Callable[..., Tensor], forward: Callable[[], Tensor]) -> Tensor:
    before = attend_with.set(attend)
    try:
        return forward()
    finally:
        attend_with.reset(before)


class PagedModel:
    """The model is changed only between `install` and `uninstall`. Without `fuse`, only what must be is."""

    def __init__(
        self,
        model: Any,
        trace: ModuleCall,
        bank: AdapterBank,
        kernels: KernelBackend,
        adapter_slots: int,
        fuse: bool,
    ) -> None:
        self.model, self._bank, self.kernels = model, bank, kernels
        self._context = context = ForwardContext(kernels)
        config, calls = self.language_model(model).config, list(trace.walk())
        self.attention = PagedAttention([call for call in calls if call.attention], config, context)
        if self.attention.cross and not model.config.is_encoder_decoder:
            raise Unsupported("its attention has other keys than one for each token")
        self.projections = Projections(context, TRACED_TOKENS, model.dtype, adapter_slots)
        # A convolution's weights are read without a call.
        convs = {each for call in calls for each in call.module.children() if isinstance(each, nn.Conv1d)}
        self.projections.reached = {*(call.module for call in calls), *convs}
        self._rotaries = [call for call in calls if is_rotary_embedding(call)]
        context.rope_outputs = [call.result for call in self._rotaries]
        self.position_axes = 3 if any(hasattr(call.module, "mrope_section") for call in self._rotaries) else 1
        self.parts: dict[nn.Module, Part] = {}
        for call in calls:
            if call.output is not None and call.input is not None and (part := self._recognise(call, fuse)):
                self.parts[call.module] = part
        recurrent = [part for part in self.parts.values() if isinstance(part, Recurrent)]
        self.state_layers = [layer for part in recurrent for layer in part.state_layers]
        kinds = [kind for kind in getattr(config, "layer_types", None) or () if kind not in _ATTENTION_LAYERS]
        if len(kinds) > len(recurrent):
            raise Unsupported(f"it has {', '.join(sorted(set(kinds)))} layers of a kind of their own")
        if len(convs) > len(recurrent):
            raise Unsupported("it has convolutions of a kind of their own")
        self._link_layers(calls)
        outputs = [call.output for call in calls if call.output is not None]
        self.devices = list(dict.fromkeys([model.device, *(each.device for each in outputs)]))
        self.vision: VisionTower | None = None
        if takes_images(model):
            self.vision = VisionTower(model, self.language_model(model), bank, kernels)
            context.bidirectional = set(filter(self.vision.is_bidirectional, self.attention.layers.values()))
        self._installed = ExitStack()
        self._plain_forwards = {module: getattr(module, forward_name(module)) for module in self.parts}

    @staticmethod
    def language_model(model: Any) -> Any:
        config = model.config.get_text_config()
        return next(
            each for each in model.modules() if isinstance(each, PreTrainedModel) and each.config is config
        )

    @staticmethod
    def tracing_forward(model: Any) -> Callable[[Tensor, Tensor], Tensor]:
        if "position_ids" not in inspect.signature(model.forward).parameters:
            raise Unsupported("it does not take the positions of unpadded rows")
        return partial(_decode, model)

    @classmethod
    def trace(cls, model: Any) -> ModuleCall:
        tracer, positions = Tracer(), _traced_positions(model)
        tokens = 3 + 6 * torch.arange(TRACED_TOKENS, device=model.device)
        forward = partial(cls.tracing_forward(model), tokens, positions[None])
        # Its advice to install other kernels is for the plain layers, which are about to be replaced.
        advice = logging.getLogger("transformers.integrations.hub_kernels")
        with redirected_attention(cls.language_model(model)), replaced(advice, "disabled", True):
            return tracer.run(model, lambda: _attending_with(tracer.attend, forward))

    def _recognise(self, call: ModuleCall, fuse: bool) -> Part | None:
        context, projections = self._context, self.projections
        if projections.fits(call):
            return projections.of(call)
        if call.attention:
            layer = self.attention.layers[call.module]
            # Layers that share keys and values hand them on in their own `forward`.
            if not fuse or not layer.writes_cache or layer in self.attention.sources.values():
                return None
            kinds = (FusedAttention, NormedAttention, ScaledQueryAttention)
            found = (kind.find(call, context, projections, layer, self.parts) for kind in kinds)
            return next(filter(None, found), None)
        recurrent = GatedDeltaNet.find(call, context, projections) or ShortConv.find(
            call, context, projections
        )
        if recurrent or not fuse:
            return recurrent
        return (
            RmsNorm.find(call, context)
            or GatedMlp.find(call, context, projections)
            or DecoderLayer.find(call, context, self.parts)
        )

    def _link_layers(self, calls: list[ModuleCall]) -> None:
        for parent in calls:
            for first, second in pairwise(parent.children):
                layer, following = self.parts.get(first.module), self.parts.get(second.module)
                if isinstance(layer, DecoderLayer) and first.output.device == second.input.device:
                    if isinstance(following, DecoderLayer):
                        layer.hand_over_to(following)
                    layer.is_last = isinstance(following, RmsNorm) and second is parent.children[-1]

    def install(self) -> None:
        keep, model, context = self._installed.enter_context, self.model, self._context
        keep(redirected_attention(self.language_model(model)))
        if self.kernels.activation_type(model.dtype) != model.dtype:
            keep(float32_activations(model))
        for module, part in self.parts.items():
            keep(replaced(module, forward_name(module), part.forward))
        for module in self.attention.tempered:
            keep(replaced(module, "attn_temperature_tuning", False))
        for module, call in {call.module: call for call in self._rotaries}.items():
            if LengthScaledRope.is_needed(call):
                rope = LengthScaledRope(call, context, _traced_positions(model))
                keep(replaced(module, forward_name(module), rope.forward))
            keep(module.register_forward_hook(lambda _, __, output: context.rope_outputs.append(output)))
        head = model.get_output_embeddings()
        keep(head.register_forward_pre_hook(lambda _, args: context.narrow(args[0])))
        if len(self.devices) > 1:
            keep(_following_devices(model))

    def uninstall(self) -> None:
        self._installed.close()

    def __call__(self, steps: dict[torch.device, StepTensors], lora_rank: int) -> Tensor:
        """The logits of the step's logit rows. It reads no tensor's value, so a CUDA graph can capture it."""
        self._context.begin(steps, lora_rank)
        step = steps[self.devices[0]]
        return _attending_with(self.attention, lambda: self._forward(step.tokens, step.position_ids))

    def _forward(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        return _decode(self.model, tokens, position_ids)

    @contextmanager
    def with_hooked_adapters(self, route: Route, logit_route: Route) -> Iterator[None]:
        """Apply what the LoRA tables cannot hold. A part that would bypass a changed module steps aside."""
        hooked = frozenset(module for adapter, _ in route if adapter for module in adapter.edits)
        with ExitStack() as stack:
            keep = stack.enter_context
            keep(replaced(self._context, "hooked", hooked))
            keep(replaced(self._context, "route", route))
            for module, part in self.parts.items():
                if not hooked.isdisjoint(part.bypassed):
                    keep(replaced(module, forward_name(module), self._plain_forwards[module]))
            keep(self._bank.route(route))
            head = self.model.get_output_embeddings()
            keep(head.register_forward_pre_hook(lambda *_: keep(self._bank.route(logit_route))))
            yield


def float32_activations(model: Any) -> ExitStack:
    """The CPU's kernels take float32 rows. The large weights stay narrow, and the small ones are widened."""
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                stack.enter_context(module.register_forward_hook(lambda _, __, output: output.float()))
            elif not isinstance(module, PackedLinear) and not type(module).__module__.startswith("marula."):
                for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                    if tensor.dtype in (torch.bfloat16, torch.float16):
                        stack.enter_context(replaced(tensor, "data", tensor.data.float()))
        return stack.pop_all()


def _following_devices(model: Any) -> ExitStack:
    """Triton launches on the current GPU, so each placed module makes its own the current one."""
    with ExitStack() as stack:
        for name, device in model.hf_device_map.items():
            module = model.get_submodule(name)
            stack.enter_context(
                module.register_forward_pre_hook(lambda *_, to=device: torch.cuda.set_device(to))
            )
        return stack.pop_all()
