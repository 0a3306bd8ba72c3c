"""Loads a source model with transformers and PEFT, and none of Marula's engine, kernels or LoRA code."""

import copy
import re
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, ClassVar

import transformers

from ...descriptions import TaskDescription
from ...messages import Json
from ...models.classes import model_class
from ...quantization.base import choose_mode, stored_config
from ...quantization.bnb import BitsAndBytesMode
from ...quantization.dequantize import load_dequantized
from ...storage import FolderSource, selection
from ...storage.progress import abridge
from ...weights.configs import CONFIG, Config, read_config
from ...weights.formats import stored_tensor_names
from .base import Reference
from .files import SourceFiles
from .with_peft import apply_adapter, switch_off_adapter, unquantize_saved_layers

SAMPLE_TEXTS = (
    "The capital of France is",
    "I expected very little, and it turned out to be the best film of the year.",
    "Order 4,096 was 3 days late:\n  naïve café staff said “sorry” — twice!",
)
# Added to a probability, so that its logarithm is finite.
TINY = 1e-20
# Inside a model, these hold nothing that its answers depend on.
_SPARE_TENSORS = re.compile(
    r"\b(pooler|position_ids|token_type_ids|inv_freq|masked_bias|attn\.bias|[kv]_scale)\b"
)
# On a GPU with FP8 tensor cores, these modes round a layer's inputs to FP8, and the reference does not.
_MAY_ROUND_INPUTS = ("fp8", "compressed-tensors", "modelopt")


class TransformersReference(Reference):
    description: ClassVar[TaskDescription]
    # For differences in log-probability. In 8bit, transformers differs from itself by 0.35 when only its
    # attention kernel changes, because activations are rounded.
    tolerances: ClassVar = {
        "float32": 0.002,
        "float16": 0.03,
        "bfloat16": 0.2,
        "8bit": 0.7,
        "4bit": 0.03,
        "int8": 0.5,
        "awq": 0.2,
        "gptq": 0.2,
        "mxfp4": 0.2,
    } | dict.fromkeys(_MAY_ROUND_INPUTS, 0.7)

    def tolerance(self, label: str) -> float:
        keeps_inputs = label in _MAY_ROUND_INPUTS and self.spec.device.type == "cpu"
        return 0.02 if keeps_inputs else super().tolerance(label)

    @cached_property
    def files(self) -> SourceFiles:
        return SourceFiles(self.spec.folder, self.adapter, self.spec.settings.trust_remote_code)

    @property
    def tokenizer(self) -> Any:
        return self.files.tokenizer

    @cached_property
    def config_beside_adapter(self) -> Config:
        """PEFT saves a head, but not its labels. Those are in a config.json beside it, if anywhere."""
        return read_config(self.adapter / CONFIG) if self.adapter else {}

    def label_names(self) -> list[str]:
        by_index = self.config_beside_adapter.get("id2label") or self.model.config.id2label
        return [str(by_index[index]) for index in sorted(by_index, key=int)]

    def conventions(self) -> Json:
        return {"tokens of a prompt": [self.tokenizer(text)["input_ids"] for text in SAMPLE_TEXTS]}

    @cached_property
    def model(self) -> Any:
        model = self.load_base()
        if self.adapter is None:
            return model
        if not self.description.media:
            self._grow_vocabulary(model)
        self.doubts += apply_adapter(model, self.adapter)
        return model

    def make_pipeline(self, task: str, **preprocessors: Any) -> Any:
        device = None if getattr(self.model, "hf_device_map", None) else self.model.device
        return transformers.pipeline(task, self.model, device=device, **preprocessors)

    def _grow_vocabulary(self, model: Any) -> None:
        """PEFT leaves that to its caller."""
        table = model.get_input_embeddings()
        name = next((name for name, module in model.named_modules() if module is table), "")
        if rows := self.saved_rows(name.rpartition(".")[2] + r"(\.base_layer)?"):
            model.resize_token_embeddings(rows, mean_resizing=False)

    def drop_adapter(self) -> bool:
        switch_off_adapter([self.model])
        return True

    def saved_rows(self, module: str) -> int | None:
        """The rows of the weight that the adapter saved whole for the module with this pattern."""
        from peft import load_peft_weights

        tensors = load_peft_weights(str(self.adapter), "cpu") if self.adapter else {}
        return next(
            (len(each) for key, each in tensors.items() if re.search(rf"\.{module}\.weight$", key)), None
        )

    def load_base(self, **options: Any) -> Any:
        spec, config = self.spec, copy.deepcopy(self.files.config)
        source = FolderSource(spec.folder)
        tensors = stored_tensor_names(source)
        if any("_orig_mod." in name for name in tensors):
            # It was saved while torch.compile had it wrapped.
            options["key_mapping"] = {r"_orig_mod\.": ""}
        names = [name for name in source.files if not name.startswith("adapter_")]
        options |= {
            "variant": next(filter(None, map(selection.variant_of, names)), None),
            "device_map": "auto" if spec.device.type == "cuda" else spec.device,
            "trust_remote_code": spec.settings.trust_remote_code,
            # No adapter is in there, so one that lies beside the weights is not applied twice.
            "adapter_kwargs": {"subfolder": CONFIG},
        }
        read = partial(self._read, model_class(self.description, config, tensors))
        wanted = spec.settings.quantization if spec.settings.quantization in ("8bit", "4bit", "fp8") else None
        mode = choose_mode(wanted, stored_config(config), spec.dtype)
        if isinstance(mode, BitsAndBytesMode):
            return mode.load_stock(partial(read, spec.folder, dtype=spec.dtype, **options), config).eval()
        return load_dequantized(
            SimpleNamespace(from_pretrained=read), spec.folder, spec.dtype, wanted, **options
        )

    def _read(self, auto_class: Any, *arguments: Any, **options: Any) -> Any:
        model, report = auto_class.from_pretrained(*arguments, output_loading_info=True, **options)
        if self.adapter and getattr(model, "is_quantized", False):
            unquantize_saved_layers(model, self.adapter)
        # The head of the pretraining task lies outside the modules of a classifier.
        tops = {name for each in (model, model.base_model) for name, _ in each.named_children()}
        inside = [name for name in report["unexpected_keys"] if name.partition(".")[0] in tops]
        if unread := sorted(name for name in inside if not _SPARE_TENSORS.search(name)):
            self.doubts.append(f"transformers leaves tensors unread: {abridge(unread, 4)}")
        return model
