"""Loads a source model with transformers and PEFT, and none of Marula's engine, kernels or LoRA code."""

import re
from functools import cached_property, partial
from typing import Any, ClassVar

from ...descriptions import TaskDescription
from ...models.classes import model_class
from ...models.files import load_config, weight_options
from ...quantization.base import choose_mode, stored_config
from ...quantization.bnb import BitsAndBytesMode
from ...quantization.dequantize import load_dequantized
from ...tasks.adapter_files import adapter_tokenizer
from ...tasks.loading import load_tokenizer
from ...weights.configs import CONFIG
from .base import Reference

SAMPLE_TEXTS = (
    "The capital of France is",
    "I expected very little, and it turned out to be the best film of the year.",
    "Order 4,096 was 3 days late:\n  naïve café staff said “sorry” — twice!",
)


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
    }

    @cached_property
    def base_tokenizer(self) -> Any:
        return load_tokenizer(self.spec.folder, self.spec)

    @cached_property
    def tokenizer(self) -> Any:
        base = self.base_tokenizer
        return adapter_tokenizer(self.adapter, base, self.spec) if self.adapter else base

    @cached_property
    def model(self) -> Any:
        model = self.load_base()
        if self.adapter is None:
            return model
        from peft import PeftModel

        # PEFT leaves it to its caller to grow the vocabulary.
        table = model.get_input_embeddings()
        name = next((name for name, module in model.named_modules() if module is table), "")
        if rows := self.saved_rows(re.escape(name) + r"(\.base_layer)?"):
            model.resize_token_embeddings(rows, mean_resizing=False)
        return PeftModel.from_pretrained(model, self.adapter).eval()

    def saved_rows(self, module: str) -> int | None:
        """The rows of the weight that the adapter saved whole for the module with this pattern."""
        from peft import load_peft_weights

        tensors = load_peft_weights(str(self.adapter), "cpu") if self.adapter else {}
        return next(
            (len(each) for key, each in tensors.items() if re.search(rf"\.{module}\.weight$", key)), None
        )

    def load_base(self, **options: Any) -> Any:
        spec = self.spec
        options |= weight_options(spec.folder) | {
            "device_map": "auto" if spec.device.type == "cuda" else spec.device,
            "trust_remote_code": spec.settings.trust_remote_code,
            # No adapter is in there, so one that lies beside the weights is not applied twice.
            "adapter_kwargs": {"subfolder": CONFIG},
        }
        config = load_config(spec)
        auto_class = model_class(self.description, config)
        wanted = spec.settings.quantization if spec.settings.quantization in ("8bit", "4bit") else None
        mode = choose_mode(wanted, stored_config(config), spec.dtype)
        if isinstance(mode, BitsAndBytesMode):
            load = partial(auto_class.from_pretrained, spec.folder, dtype=spec.dtype, **options)
            return mode.load_model(load, config).eval()
        return load_dequantized(auto_class, spec.folder, spec.dtype, **options)
