"""An embedding is compared with the one that sentence-transformers gives."""

from functools import cached_property
from typing import Any, ClassVar

import torch

from ...descriptions import EMBEDDING
from ...errors import UsageError
from ...messages import Json
from .base import Comparison
from .plain import SAMPLE_TEXTS, TransformersReference
from .sentence_models import INSTALL_ADVICE, LONG_TEXT, is_installed, sentence_model


class EmbeddingReference(TransformersReference):
    description = EMBEDDING
    unit = "of the vector's length"
    fields = ("prompt", "prompt_name")
    # A distance of 0.14 between unit vectors is a cosine of 0.99.
    tolerances: ClassVar = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.08, "4bit": 0.05, "int8": 0.14}

    def samples(self) -> list[Json]:
        named = [{"prompt": SAMPLE_TEXTS[0], "prompt_name": name} for name in ("query", "document")]
        return [*({"prompt": text} for text in SAMPLE_TEXTS), *named, {"prompt": LONG_TEXT}]

    def complete(self, instance: Json) -> Json:
        if not is_installed():
            raise UsageError(INSTALL_ADVICE)
        return instance | {"truncate": True}

    @cached_property
    def encoder(self) -> Any:
        return sentence_model("SentenceTransformer", self, self.spec.settings.max_model_len)

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        options = {"prompt_name": instance.get("prompt_name"), "show_progress_bar": False}
        own = self.encoder.encode(instance["prompt"], convert_to_tensor=True, **options).float().cpu()
        served = torch.tensor(prediction["embedding"])
        if served.shape != own.shape:
            return Comparison(0, 0, fault=f"it has {len(served)} dimensions, and the source's has {len(own)}")
        agrees = torch.cosine_similarity(served, own, 0) >= 0.99
        return Comparison(float((served - own).norm() / own.norm()), int(agrees))
