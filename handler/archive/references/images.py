"""An image is compared, pixel by pixel, with the one that diffusers renders from the same seed."""

import base64
import io
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ...errors import import_extra
from ...messages import Json
from ...storage import FolderSource, selection
from ...weights.configs import ADAPTER_CONFIG, CONFIG, read_config
from .base import Comparison, Reference
from .with_peft import apply_adapter, switch_off_adapter

diffusers = import_extra("diffusers", "diffusers", "text-to-image")

from PIL import Image  # noqa: E402

# Of 255. Rounding alone moves a pixel by one.
_CLOSE = 1


class ImageReference(Reference):
    unit = "levels of 255 a pixel"
    tolerances: ClassVar = {"float32": 0.1, "float16": 2, "bfloat16": 8, "8bit": 12, "4bit": 12, "int8": 12}
    fields = ("prompt", "negative_prompt", "steps", "guidance_scale", "width", "height", "seed")

    def samples(self) -> list[Json]:
        return [{"prompt": "a marula tree at dusk"}, {"prompt": "an elephant, ink drawing", "seed": 1}]

    def complete(self, instance: Json) -> Json:
        size = {side: self.served[side] for side in ("width", "height")}
        return {"steps": 4, "seed": 0} | size | instance | {"format": "png"}

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        options = {name: instance[name] for name in self.fields if name in instance}
        generator = torch.Generator().manual_seed(options.pop("seed"))
        steps = options.pop("steps")
        own = self._pipeline(num_inference_steps=steps, generator=generator, **options).images[0]
        served = Image.open(io.BytesIO(base64.b64decode(prediction["image"])))
        if own.size != served.size:
            return Comparison(0, 0, fault="its image has another size than the source's")
        apart = np.abs(np.asarray(own, dtype=int) - np.asarray(served, dtype=int))
        return Comparison(float(apart.mean()), int((apart <= _CLOSE).sum()), apart.size)

    def drop_adapter(self) -> bool:
        switch_off_adapter(
            each for each in self._pipeline.components.values() if isinstance(each, torch.nn.Module)
        )
        return True

    @cached_property
    def _pipeline(self) -> Any:
        spec = self.spec
        names = FolderSource(spec.folder).files
        pipeline = diffusers.AutoPipelineForText2Image.from_pretrained(
            spec.folder,
            dtype=spec.dtype,
            variant=next(filter(None, map(selection.variant_of, names)), None),
            trust_remote_code=spec.settings.trust_remote_code,
            local_files_only=True,
            **self._quantization(),
        )
        if self.served["scheduler"] == "DPMSolverMultistepScheduler":
            pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
        if self.adapter:
            self.doubts += _apply_lora(pipeline, self.adapter)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline.to(spec.device)

    def _quantization(self) -> dict[str, Any]:
        from ...quantization.base import choose_mode
        from ...quantization.bnb import BitsAndBytesMode

        spec = self.spec
        for part in ("unet", "transformer"):
            if config := read_config(spec.folder / part / CONFIG):
                mode = choose_mode(spec.settings.quantization, config.get("quantization_config"), spec.dtype)
                if isinstance(mode, BitsAndBytesMode) and not mode.stored:
                    parts = {part: diffusers.BitsAndBytesConfig(**mode.options())}
                    return {"quantization_config": diffusers.PipelineQuantizationConfig(quant_mapping=parts)}
        return {}


def _apply_lora(pipeline: Any, folder: Path) -> list[str]:
    """diffusers would load a folder in PEFT's layout as one that does nothing, so PEFT loads those."""
    denoiser = "unet" if hasattr(pipeline, "unet") else "transformer"
    parts = {config.parent.name: config.parent for config in folder.glob(f"*/{ADAPTER_CONFIG}")}
    if (folder / ADAPTER_CONFIG).is_file():
        parts = {denoiser: folder}
    if not parts:
        pipeline.load_lora_weights(
            folder, weight_name=next(filter(selection.is_weights, FolderSource(folder).files))
        )
    return [doubt for part, place in parts.items() for doubt in apply_adapter(getattr(pipeline, part), place)]
