"""Writing a complete model folder: merged, cast or quantized, and proven to load and answer."""

import gc
import math
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import devices
from ..adapters.merging import merge_adapter
from ..descriptions import EMBEDDING, TEXT_GENERATION, describe
from ..errors import ModelError, UsageError
from ..models.files import explained, load_config
from ..models.loading import load_for
from ..models.processors import has_processor, load_image_processor, save_image_processor
from ..models.servable import check_adapter_task, refuse_foreign_head
from ..quantization.base import stored_config
from ..settings import DEFAULT_ADAPTER, Settings
from ..storage import FolderSource
from ..storage.progress import abridge
from ..storage.publish import publish, remove
from ..storage.uris import local_path
from ..tasks.adapter_files import (
    adapter_generation_config,
    adapter_tokenizer,
    has_tokenizer,
    with_template_in,
)
from ..tasks.base import ModelSpec
from ..tasks.loading import load_tokenizer
from ..tasks.text_classification.labels import Labels
from ..upkeep.checkpoints import TRAINER_STATE
from ..weights.checks import check_complete
from ..weights.configs import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, read_config
from ..weights.kind import detect_task
from ..weights.sentence_modules import MODULE_FILE, MODULES
from ..weights.sources import Sources
from .awq import awq_wrapper_class, quantize_awq
from .precision import cast_model, stored_weights, working_dtype
from .quality import encode, make_batches, perplexity, read_passages

# The base's files that are copied as they are. A model that also sees pictures needs its processor's.
_COPIED = re.compile(
    r"(licen[cs]e|notice)[^/]*|(generation|(video_)?(pre)?processor)_config\.json", re.IGNORECASE
)


@dataclass(frozen=True)
class ExportOptions:
    max_shard_size: int
    max_perplexity_ratio: float
    text: Path | None = None
    tokenizer: Path | None = None
    force: bool = False


@dataclass(frozen=True)
class ExportReport:
    output: str
    task: str
    precision: str
    quantization: str | None
    merged: str | None
    files: dict[str, int]
    perplexity_before: float
    perplexity_after: float


def export(sources: Sources, target: Path, options: ExportOptions) -> ExportReport:
    """The default adapter, if there is one, is merged. Nothing is left at `target` unless all is well."""
    job, state = _Export(sources, options), _trainer_state(sources.settings)
    inputs = [sources.model, *sources.adapters.values(), *filter(None, (options.text, options.tokenizer))]
    with publish(target, options.force, job.disk_bytes, inputs) as folder:
        before, batches = job.write(folder)
        gc.collect()
        after = perplexity(job.load(replace(job.spec, folder=folder)), job.description, batches)
        if not after <= before * options.max_perplexity_ratio:
            raise ModelError(
                f"the export was not kept: perplexity went from {before:.4g} to {after:.4g}, more than "
                f"{options.max_perplexity_ratio:g} times. Use more bits, or raise --max-perplexity-ratio."
            )
        if state:
            (folder / TRAINER_STATE).write_bytes(state)
        files = {path.name: path.stat().st_size for path in sorted(folder.iterdir()) if path.is_file()}
    precision, settings = str(job.dtype).removeprefix("torch."), sources.settings
    return ExportReport(
        str(target), job.task, precision, settings.quantization, settings.adapter, files, before, after
    )


class _Export:
    """The constructor makes every check that needs no weights."""

    def __init__(self, sources: Sources, options: ExportOptions) -> None:
        settings = sources.settings
        self.options, self.quantization = options, settings.quantization
        self.base, self.adapter = sources.model, sources.adapters.get(DEFAULT_ADAPTER)
        self.task = settings.task_name or detect_task(
            FolderSource(self.base), FolderSource(self.adapter) if self.adapter else None
        )
        self.description = describe(self.task)
        if self.description.media or not self.description.auto_class:
            raise UsageError(f"a {self.task} model cannot be exported; use `marula shard` or `marula pack`")
        self.calibration, self.measured = read_passages(options.text)

        if self.adapter:
            check_adapter_task(read_config(self.adapter / ADAPTER_CONFIG), self.adapter, self.description)
        else:
            refuse_foreign_head(read_config(self.base / CONFIG), self.base, self.description)
        check_complete(self.base)
        with explained(str(self.base)):
            stored_dtype, count = stored_weights(self.base)
        default = torch.float16 if self.quantization == "awq" else stored_dtype
        self.dtype = default if settings.precision == "auto" else getattr(torch, settings.precision)
        # bitsandbytes' weights, of up to a byte each, lie beside a plain copy for a while.
        self.disk_bytes = count * (self.dtype.itemsize + (self.quantization in ("8bit", "4bit")))
        device = devices.choose_device(settings.device)
        plain = settings.model_copy(update={"quantization": None})
        self.spec = ModelSpec(self.base, plain, device, working_dtype(stored_dtype, self.dtype, device), {})

        config = load_config(self.spec)
        if stored_config(config):
            raise UsageError(
                f"{settings.model} is already quantized. "
                "Give the plain model as MODEL, and any adapter with --adapter."
            )
        if self.quantization == "awq":
            if self.description is not TEXT_GENERATION:
                raise UsageError(
                    f"autoawq quantizes only text-generation models, and this one is {self.task}"
                )
            awq_wrapper_class(config.model_type)
        holders = (folder for folder in (self.base, self.adapter) if folder and has_tokenizer(folder))
        self.base_tokenizer = load_tokenizer(options.tokenizer or next(holders, self.base), self.spec)
        self.tokenizer = self.base_tokenizer
        if self.adapter and options.tokenizer:
            self.tokenizer = with_template_in(self.adapter, self.base_tokenizer)
        elif self.adapter:
            self.tokenizer = adapter_tokenizer(self.adapter, self.base_tokenizer, self.spec)
        self.copied = [self.base / name for name in FolderSource(self.base).files if _COPIED.fullmatch(name)]
        # An embedder never runs the pooler of its model.
        self.unused = self.description.head_modules if self.description is EMBEDDING else ()
        saved = [each for each in (self.adapter, self.base) if each and (each / MODULES).is_file()]
        self.modules_folder = next(iter(saved), None)

    def write(self, folder: Path) -> tuple[float, list[Any]]:
        """Returns the perplexity before any cast or quantization, and what it was measured on."""
        model = self._merged_model()
        batches = make_batches(model, self.description, encode(self.measured, self.tokenizer, model))
        before = perplexity(model, self.description, batches)
        if not math.isfinite(before):
            raise ModelError(
                "the model's logits are not finite even before the export; its weights are damaged"
            )
        if self.quantization == "awq":
            quantize_awq(model, encode(self.calibration, self.tokenizer, model))
        cast_model(model, self.dtype)
        if self.quantization in (None, "awq"):
            self._save(model, folder)
        else:
            # bitsandbytes quantizes only while it loads.
            plain = folder.with_name(f"{folder.name}.plain")
            self._save(model, plain)
            del model
            gc.collect()
            settings = self.spec.settings.model_copy(update={"quantization": self.quantization})
            self._save(
                self.load(replace(self.spec, folder=plain, settings=settings, dtype=self.dtype), stock=True),
                folder,
            )
            remove(plain)
        return before, batches

    def load(self, spec: ModelSpec, stock: bool = False) -> Any:
        return load_for(
            replace(self.description, head_modules=self.unused), spec, repack=False, stock=stock
        ).model

    def _merged_model(self) -> Any:
        if self.adapter is None:
            return self.load(self.spec)
        loaded = load_for(self.description, self.spec, repack=False)
        model = loaded.model
        labels = Labels.of(model.config.id2label, model.config.problem_type)
        merged = merge_adapter(model, self.adapter)
        if not self.unused and (absent := [name for name in loaded.lacking if name not in merged.supplies]):
            raise ModelError(f"neither the model nor its adapter has these tensors: {abridge(absent)}")
        if self.description.output in ("label", "entities"):
            _set_labels(model.config, labels.for_adapter(self.adapter, model.config.num_labels))
        if not model.can_generate():
            return model
        base = model.generation_config
        own = adapter_generation_config(self.adapter, self.tokenizer, base, self.base_tokenizer)
        if own is not base:
            model.generation_config = own
            self.copied = [path for path in self.copied if path.name != GENERATION_CONFIG]
        return model

    def _save(self, model: Any, folder: Path) -> None:
        generation_config = model.generation_config if model.can_generate() else None
        if generation_config:
            # transformers loads, but will not save, such common settings as a temperature with no sampling.
            model.generation_config = transformers.GenerationConfig()
        model.save_pretrained(folder, max_shard_size=self.options.max_shard_size)
        if generation_config:
            generation_config.to_json_file(folder / GENERATION_CONFIG)
        self.tokenizer.save_pretrained(folder)
        for path in self.copied:
            shutil.copyfile(path, folder / path.name)
        if self.adapter and has_processor(self.adapter):
            trust = self.spec.settings.trust_remote_code
            save_image_processor(load_image_processor(self.adapter, trust_remote_code=trust), folder)
        if source := self.modules_folder:
            for name in filter(MODULE_FILE.fullmatch, FolderSource(source).files):
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)
        # safetensors leaves its files readable by their owner alone, and a container runs as another user.
        for path in folder.glob("*.safetensors"):
            shutil.copymode(folder / CONFIG, path)


def _set_labels(config: Any, labels: Labels) -> None:
    config.id2label, config.problem_type = dict(enumerate(labels.names)), labels.problem_type
    config.label2id = {name: index for index, name in enumerate(labels.names)}


def _trainer_state(settings: Settings) -> bytes | None:
    """The record of the last training. It is no part of a model, so it was not fetched with one."""
    uri = str(settings.adapter or settings.model)
    if folder := local_path(uri):
        return (folder / TRAINER_STATE).read_bytes() if (folder / TRAINER_STATE).is_file() else None
    source = settings.fetcher().source(uri, everything=True)
    return source.read(TRAINER_STATE) if TRAINER_STATE in source.files else None
