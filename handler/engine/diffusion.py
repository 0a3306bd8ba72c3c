"""The diffusion executor. It renders one batch of images within the free memory, on the task's own thread."""

import base64
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ..devices import free_memory
from ..errors import MarulaError
from ..failures import is_out_of_memory
from ..messages import Json

log = logging.getLogger(__name__)

JPEG_QUALITY = 90
# About how many values are alive for each pixel while the VAE decodes, which is a render's peak.
_VALUES_PER_PIXEL = 2200


class Abandoned(Exception):
    """Nobody waits for the render any more."""


@dataclass(frozen=True)
class Recipe:
    """What the images of one batch must have in common."""

    adapter: str | None
    width: int
    height: int
    steps: int | None
    guidance_scale: float | None
    # To SDXL, no negative prompt is not the same as an empty one.
    has_negative_prompt: bool


@dataclass(frozen=True)
class RenderRequest:
    recipe: Recipe
    prompt: str
    negative_prompt: str | None
    seed: int
    format: str


class Renderer:
    def __init__(self, pipeline: Any, denoiser: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.pipeline, self.device, self.dtype = pipeline, device, dtype
        self.vae: Any = getattr(pipeline, "vae", None)
        if self.vae is not None and hasattr(self.vae, "enable_slicing"):
            self.vae.enable_slicing()
        stacks = [child for child in denoiser.children() if isinstance(child, nn.ModuleList)]
        self._checkpoints = [denoiser, *(block for stack in stacks for block in stack)]

    def images_that_fit(self, recipe: Recipe) -> int:
        each = recipe.width * recipe.height * _VALUES_PER_PIXEL * self.dtype.itemsize
        return free_memory(self.device) // each

    def render(
        self, requests: list[RenderRequest], lora: AbstractContextManager[object], wanted: Callable[[], bool]
    ) -> list[Json | MarulaError]:
        """Each request's result or error. Raises Abandoned within one block of `wanted` turning false."""

        def stop_unless_wanted(*_: Any) -> None:
            if not wanted():
                raise Abandoned

        with ExitStack() as stack:
            # Hooks, because not every pipeline has a step callback, and one step can take a minute.
            for module in self._checkpoints:
                stack.enter_context(module.register_forward_pre_hook(stop_unless_wanted))
            stack.enter_context(lora)
            return self._within_memory(requests, tiled=self.images_that_fit(requests[0].recipe) < 1)

    def _within_memory(
        self, requests: list[RenderRequest], tiled: bool = False, sliced: bool = False
    ) -> list[Json | MarulaError]:
        """Out of memory, try one image at a time, then VAE tiles, then attention slices.

        Slices come last because torch's fused attention, which they replace, usually needs less.
        """
        try:
            with self._frugal(tiled, sliced):
                return self._call_pipeline(requests)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            log.warning("Out of memory for %d images; trying a way that needs less", len(requests))
        if len(requests) > 1:
            return [result for request in requests for result in self._within_memory([request], tiled)]
        if sliced:
            recipe = requests[0].recipe
            return [MarulaError(f"out of memory at {recipe.width}x{recipe.height}; ask for a smaller image")]
        return self._within_memory(requests, tiled=True, sliced=tiled)

    @contextmanager
    def _frugal(self, tiled: bool, sliced: bool) -> Iterator[None]:
        with ExitStack() as undo:
            if self.dtype == torch.float16 and self.vae is not None:
                # SDXL decodes in float32, and does not cast its VAE back when that fails.
                undo.callback(self.vae.type, self.vae.dtype)
            if tiled and hasattr(self.vae, "enable_tiling"):
                self.vae.enable_tiling()
                undo.callback(self.vae.disable_tiling)
            if sliced:
                self.pipeline.enable_attention_slicing("max")
                undo.callback(self.pipeline.disable_attention_slicing)
            yield

    @torch.inference_mode()
    def _call_pipeline(self, requests: list[RenderRequest]) -> list[Json | MarulaError]:
        recipe = requests[0].recipe
        optional = {
            "num_inference_steps": recipe.steps,
            "guidance_scale": recipe.guidance_scale,
            "negative_prompt": [each.negative_prompt for each in requests]
            if recipe.has_negative_prompt
            else None,
        }
        output = self.pipeline(
            prompt=[request.prompt for request in requests],
            width=recipe.width,
            height=recipe.height,
            # One for each image, on the CPU: a seed then gives the same noise in any batch, on any device.
            generator=[torch.Generator().manual_seed(request.seed) for request in requests],
            output_type="np",
            **{name: value for name, value in optional.items() if value is not None},
        )
        flags = getattr(output, "nsfw_content_detected", None) or getattr(output, "nsfw_detected", None)
        flags = flags or [False] * len(requests)
        return [self._result(*each) for each in zip(requests, output.images, flags, strict=True)]

    def _result(self, request: RenderRequest, values: np.ndarray, blocked: bool) -> Json | MarulaError:
        if not np.isfinite(values).all():
            return MarulaError("the image's values are not finite; try precision bfloat16 or float32")
        if values.shape[:2] != (request.recipe.height, request.recipe.width):
            return MarulaError(f"the model drew {values.shape[1]}x{values.shape[0]}; ask for that size")
        file = io.BytesIO()
        self.pipeline.numpy_to_pil(values)[0].save(file, request.format, quality=JPEG_QUALITY)
        image = base64.b64encode(file.getvalue()).decode("ascii")
        result = {"image": image, "mime_type": f"image/{request.format}", "seed": request.seed}
        return result | {"blocked": True} if blocked else result
