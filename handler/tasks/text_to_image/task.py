"""The text-to-image task: checks requests, groups those that can share a batch, and polls the render."""

import secrets
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from ...engine.diffusion import Abandoned, Recipe, Renderer, RenderRequest
from ...errors import BadRequest, MarulaError
from ...failures import explain
from ...messages import Event, Json
from ..base import Job, ModelSpec, Options, Task
from .lora import ImageLora
from .pipeline import ImageModel

MAX_SIDE = 2048
MAX_STEPS = 150
MAX_PROMPT_CHARACTERS = 20_000
# The longest that one step waits for the render. A lost client is noticed between steps, but each step
# costs the host a little of the CPU that the render needs.
_POLL_SECONDS = 0.25


class TextToImageOptions(Options):
    """An option that is None takes the model's own value."""

    prompt: str = Field(max_length=MAX_PROMPT_CHARACTERS)
    negative_prompt: str | None = Field(None, max_length=MAX_PROMPT_CHARACTERS)
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)
    guidance_scale: float | None = Field(None, ge=0, le=100)
    width: int | None = Field(None, ge=8, le=MAX_SIDE)
    height: int | None = Field(None, ge=8, le=MAX_SIDE)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    format: Literal["jpeg", "png"] = "jpeg"
    truncate: bool = False

    @field_validator("format", mode="before")
    @classmethod
    def _any_spelling(cls, name: Any) -> Any:
        return name.lower().replace("jpg", "jpeg") if isinstance(name, str) else name


class TextToImage(Task):
    options = TextToImageOptions
    prepare_threads = "one"
    warm_up_instance: ClassVar[Json] = {"prompt": "a", "steps": 2, "width": 64, "height": 64}

    def __init__(self, spec: ModelSpec) -> None:
        self.model = ImageModel(spec)
        self.renderer = Renderer(self.model.pipeline, self.model.denoiser, spec.device, spec.dtype)
        self.parameter_count = self.model.parameter_count
        self.capacity = spec.settings.max_batch or (4 if spec.device.type == "cpu" else 8)
        self._loras: dict[str, ImageLora] = {}
        # Every job that is held, oldest first.
        self._jobs: dict[Job, None] = {}
        self._thread = ThreadPoolExecutor(1, "render")
        self._batch: list[Job] = []
        self._render: Future[list[Json | MarulaError]] | None = None
        self._images = 0

    def describe(self) -> Json:
        model = self.model
        return {
            "width": model.width,
            "height": model.height,
            "steps": model.steps,
            "context_length": model.prompt_tokens,
            "scheduler": type(model.pipeline.scheduler).__name__,
        }

    def stats(self) -> dict[str, float]:
        return {"images_total": self._images}

    def prepare(self, options: TextToImageOptions) -> RenderRequest:
        model = self.model
        for field in ("negative_prompt", "guidance_scale"):
            if getattr(options, field) is not None and not model.takes(field):
                raise BadRequest(f"a {type(model.pipeline).__name__} has no use for it", field)
        for field in ("width", "height"):
            if (side := getattr(options, field)) and side % model.size_multiple:
                raise BadRequest(f"{side} is not a multiple of {model.size_multiple}", field)
        for field in ("prompt", "negative_prompt"):
            if (text := getattr(options, field)) and model.prompt_tokens and not options.truncate:
                count = model.count_tokens(text)
                if count > model.prompt_tokens:
                    reason = f"it has {count} tokens, and the model reads {model.prompt_tokens}"
                    raise BadRequest(f"{reason}; shorten it, or set truncate", field)
        recipe = Recipe(
            options.adapter,
            options.width or model.width,
            options.height or model.height,
            options.steps or model.steps,
            options.guidance_scale,
            options.negative_prompt is not None,
        )
        # 32 bits, so that the seed survives clients that read JSON numbers as floats.
        seed = secrets.randbits(32) if options.seed is None else options.seed
        return RenderRequest(recipe, options.prompt, options.negative_prompt, seed, options.format)

    def add(self, job: Job) -> None:
        self._jobs[job] = None

    def remove(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def step(self) -> list[Event]:
        if self._render is None:
            if not self._jobs:
                return []
            self._render = self._start()
        if not wait([self._render], _POLL_SECONDS).done:
            return []
        render, self._render = self._render, None
        try:
            results = render.result()
        except Abandoned:
            return []
        except Exception as error:
            results = [explain(error, "drawing the image")] * len(self._batch)
        events = []
        for job, result in zip(self._batch, results, strict=True):
            if job in self._jobs:
                self.remove(job)
                self._images += isinstance(result, dict)
                events.append(
                    job.event(result=result) if isinstance(result, dict) else job.event(error=result)
                )
        return events

    def _start(self) -> Future[list[Json | MarulaError]]:
        """Render the oldest job, and those that can join it."""
        recipe = next(iter(self._jobs)).work.recipe
        room = max(1, self.renderer.images_that_fit(recipe))
        batch = self._batch = [job for job in self._jobs if job.work.recipe == recipe][:room]
        return self._thread.submit(
            self.renderer.render,
            [job.work for job in batch],
            self._loras[recipe.adapter].applied() if recipe.adapter else nullcontext(),
            lambda: any(job in self._jobs for job in batch),
        )

    def load_adapter(self, name: str, folder: Path) -> None:
        self._loras[name] = ImageLora(
            folder, self.model.pipeline, self.model.denoiser_name, self.renderer.dtype
        )

    def unload_adapter(self, name: str) -> None:
        del self._loras[name]
