"""Loads a diffusers pipeline strictly, and reads its defaults and limits from its parts."""

import copy
import inspect
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from ...adapters.tensors import some
from ...diffusers_internals import loads_connected_pipelines, text_to_image_class
from ...errors import ModelError, UsageError
from ...models.files import explained, weight_options
from ...models.mapped_files import MappedFiles
from ...models.strictness import refuse_unread
from ...quantization.base import choose_mode
from ...quantization.bnb import BitsAndBytesMode
from ...weights.configs import CONFIG, PIPELINE_CONFIG, Config, read_config
from ..base import ModelSpec
from ..loading import load_model, load_tokenizer

DPM_SOLVER_STEPS = 25
_DENOISERS = ("unet", "transformer", "decoder")


class ImageModel:
    def __init__(self, spec: ModelSpec) -> None:
        pipeline = self.pipeline = _load_pipeline(spec)
        self.denoiser_name = next((name for name in _DENOISERS if name in pipeline.components), "")
        if not self.denoiser_name:
            raise ModelError(f"a {type(pipeline).__name__} has no unet or transformer to serve")
        self.denoiser = pipeline.components[self.denoiser_name]
        modules = [part for part in pipeline.components.values() if isinstance(part, torch.nn.Module)]
        self.parameter_count = sum(each.numel() for module in modules for each in module.parameters())
        parameters = inspect.signature(pipeline.__call__).parameters
        self._defaults = {name: parameter.default for name, parameter in parameters.items()}

        self.steps: int | None = self._defaults.get("num_inference_steps")
        if _dpm_solver_suits(pipeline):
            pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(pipeline.scheduler.config)
            self.steps = DPM_SOLVER_STEPS
        self._read_sizes()
        self._read_prompt_limit()

    def takes(self, option: str) -> bool:
        # Flux accepts a negative prompt, and ignores it.
        ignored = option == "negative_prompt" and self._defaults.get("true_cfg_scale") == 1
        return option in self._defaults and not ignored

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer(text=text, truncation=False, verbose=False)["input_ids"])

    def _read_sizes(self) -> None:
        pipeline, config = self.pipeline, self.denoiser.config
        scale = getattr(pipeline, "vae_scale_factor", 1)
        sample = getattr(pipeline, "default_sample_size", None) or config.get("sample_size") or 1024 // scale
        rows, columns = (sample, sample) if isinstance(sample, int) else sample
        self.width: int = self._defaults.get("width") or columns * scale
        self.height: int = self._defaults.get("height") or rows * scale
        patch = config.get("patch_size")
        processor = getattr(getattr(pipeline, "image_processor", None), "config", {})
        self.size_multiple: int = max(
            8, scale * (patch if isinstance(patch, int) else 1), processor.get("vae_scale_factor") or 1
        )

    def _read_prompt_limit(self) -> None:
        # Where the encoders differ, as CLIP and T5 do in Flux, the last one reads the whole prompt.
        parts = self.pipeline.components
        names = sorted(name for name in parts if name.startswith("tokenizer") and parts[name] is not None)
        # A copy, because a tokenizer cannot be used by two threads at once.
        self._tokenizer: Any = copy.deepcopy(parts[names[-1]]) if names else None
        limit = self._defaults.get("max_sequence_length")
        if not limit or isinstance(self._tokenizer, transformers.CLIPTokenizer):
            limit = getattr(self._tokenizer, "model_max_length", None)
        self.prompt_tokens: int | None = limit if self._tokenizer and limit and limit < 2**31 else None


def _dpm_solver_suits(pipeline: Any) -> bool:
    """A distilled model, such as Turbo, Lightning or LCM, needs the scheduler that it came with."""
    scheduler = pipeline.scheduler
    return (
        isinstance(pipeline, diffusers.StableDiffusionPipeline | diffusers.StableDiffusionXLPipeline)
        and diffusers.DPMSolverMultistepScheduler in scheduler.compatibles
        and scheduler.config.get("timestep_spacing") != "trailing"
    )


def _load_pipeline(spec: ModelSpec) -> Any:
    index = read_config(spec.folder / PIPELINE_CONFIG)
    if not index:
        raise ModelError(f"{spec.folder} is not a diffusers pipeline: it has no {PIPELINE_CONFIG}")
    trusted = spec.settings.trust_remote_code
    with explained(str(spec.folder), spec.folder.glob("**/*.json")):
        pipeline = _pipeline_class(index, spec).from_pretrained(
            spec.folder,
            dtype=spec.dtype,
            use_safetensors=None if trusted else True,
            trust_remote_code=trusted,
            local_files_only=True,
            **_load_parts(index, spec),
        )
    pipeline.set_progress_bar_config(disable=True)
    if spec.device.type == "cpu" and isinstance(getattr(pipeline, "vae", None), diffusers.AutoencoderKL):
        # oneDNN then decodes without reordering each large activation.
        pipeline.vae.to(memory_format=torch.channels_last)
    return pipeline.to(spec.device)


def _pipeline_class(index: Config, spec: ModelSpec) -> Any:
    name = index.get("_class_name")
    entries = {key: value for key, value in index.items() if isinstance(value, list) and value}
    places = {key: spec.folder / ("" if key == "_class_name" else key) for key in entries}
    custom = [key for key, place in places.items() if (place / f"{entries[key][0]}.py").is_file()]
    if custom and not spec.settings.trust_remote_code:
        raise ModelError(
            f"{spec.folder} has its own code for {some(custom)}; to run it, set TRUST_REMOTE_CODE=true"
        )
    if "_class_name" in custom:
        return diffusers.DiffusionPipeline
    found = text_to_image_class(name)
    if found is None:
        raise ModelError(f"diffusers has no text-to-image pipeline for the {name} in {spec.folder}")
    if loads_connected_pipelines(found) and (spec.folder / "README.md").is_file():
        raise ModelError(
            f"a {found.__name__} loads further models that its README.md names; "
            "load it with diffusers, and serve what save_pretrained writes"
        )
    return found


def _load_parts(index: Config, spec: ModelSpec) -> dict[str, Any]:
    """The parts that have weights. Left to the pipeline, a missing tensor would be filled with noise."""
    parts = {}
    for name, entry in index.items():
        if name.startswith("_") or not (isinstance(entry, list) and len(entry) == 2 and all(entry)):
            continue
        library, class_name = map(str, entry)
        home = {"diffusers": diffusers, "transformers": transformers}.get(library)
        part_class: Any = getattr(home or getattr(diffusers.pipelines, library, None), class_name, None)
        if not (spec.folder / name).is_dir():
            raise ModelError(f"{spec.folder} lacks the folder {name}, which its {PIPELINE_CONFIG} lists")
        if isinstance(part_class, type) and issubclass(part_class, torch.nn.Module):
            parts[name] = _load_part(part_class, spec.folder / name, spec)
        elif home is transformers and "Tokenizer" in class_name:
            # Only a check: the pipeline loads its own class, but would make up a vocabulary that is missing.
            load_tokenizer(spec.folder / name, spec)
    return parts


def _load_part(part_class: Any, folder: Path, spec: ModelSpec) -> Any:
    options = weight_options(folder)
    if not (options["use_safetensors"] or spec.settings.trust_remote_code):
        raise ModelError(
            f"{folder} has only pickled weights; save them as safetensors, or set TRUST_REMOTE_CODE=true"
        )
    if issubclass(part_class, transformers.PreTrainedModel):
        plain = spec.settings.model_copy(update={"quantization": None})
        return load_model(part_class, replace(spec, folder=folder, settings=plain, adapters={}))
    wanted = spec.settings.quantization if folder.name in _DENOISERS else None
    mode = choose_mode(wanted, read_config(folder / CONFIG).get("quantization_config"), spec.dtype)
    if isinstance(mode, BitsAndBytesMode) and spec.device.type == "cpu":
        raise UsageError(f"diffusers runs {mode.name} only on a GPU; on a CPU, use int8 on plain weights")
    mapped = MappedFiles()
    load = partial(_load_diffusers_model, part_class, folder, spec, mapped, **options)
    model = replace(mode, device=spec.device).load_denoiser(load)
    mapped.detach(model)
    return model


def _load_diffusers_model(
    model_class: Any, folder: Path, spec: ModelSpec, mapped: MappedFiles, **options: Any
) -> Any:
    model, report = model_class.from_pretrained(folder, dtype=spec.dtype, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ModelError(f"{folder} lacks these tensors: {some(sorted(report['missing_keys']))}")
    refuse_unread(report["unexpected_keys"], model, folder)
    mapped.note(model)
    return model.requires_grad_(False)
