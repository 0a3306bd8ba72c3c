"""An embedding is compared with the one that sentence-transformers gives."""

import tempfile
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar
from unittest import mock

import torch

from ...descriptions import EMBEDDING
from ...errors import UsageError
from ...messages import Json
from ...weights.configs import CONFIG
from .base import Comparison
from .plain import SAMPLE_TEXTS, TransformersReference


class EmbeddingReference(TransformersReference):
    description = EMBEDDING
    unit = "of the vector's length"
    fields = ("prompt", "prompt_name")
    # A distance of 0.14 between unit vectors is a cosine of 0.99.
    tolerances: ClassVar = {"float32": 0.001, "float16": 0.02, "bfloat16": 0.08, "4bit": 0.05, "int8": 0.14}

    def samples(self) -> list[Json]:
        named = [{"prompt": SAMPLE_TEXTS[0], "prompt_name": name} for name in ("query", "document")]
        # Longer than most models read, so that a different limit shows.
        return [*({"prompt": text} for text in SAMPLE_TEXTS), *named, {"prompt": " ".join(SAMPLE_TEXTS * 12)}]

    def complete(self, instance: Json) -> Json:
        if not find_spec("sentence_transformers"):
            raise UsageError("its reference is not installed: pip install 'marula[sentence-transformers]'")
        return instance | {"truncate": True}

    @cached_property
    def encoder(self) -> Any:
        """The library's modules around `model`, which has the adapter and can read any quantized format."""
        from sentence_transformers import SentenceTransformer
        from sentence_transformers.base.modules import Transformer

        files = {path.name: path for path in self.spec.folder.iterdir()}
        if self.adapter:
            if (self.adapter / "modules.json").is_file():
                files = {name: path for name, path in files.items() if "sentence_" not in name}
            files |= {path.name: path for path in self.adapter.iterdir() if path.name != CONFIG}
        # The library has no public way to take a model that is loaded already.
        with tempfile.TemporaryDirectory() as folder, mock.patch.object(Transformer, "_load_model") as load:
            load.return_value = self.model
            for name, path in files.items():
                if not name.startswith("adapter_"):
                    Path(folder, name).symlink_to(path.resolve())
            encoder = SentenceTransformer(
                folder,
                device=str(self.model.device),
                local_files_only=True,
                trust_remote_code=self.spec.settings.trust_remote_code,
            )
        if wanted := self.spec.settings.max_model_len:
            encoder.max_seq_length = min(encoder.max_seq_length, wanted)
        return encoder

    def compare(self, instance: Json, prediction: Json) -> Comparison:
        options = {"prompt_name": instance.get("prompt_name"), "show_progress_bar": False}
        own = self.encoder.encode(instance["prompt"], convert_to_tensor=True, **options).float().cpu()
        served = torch.tensor(prediction["embedding"])
        if served.shape != own.shape:
            return Comparison(0, 0, fault=f"it has {len(served)} dimensions, and the source's has {len(own)}")
        agrees = torch.cosine_similarity(served, own, 0) >= 0.99
        return Comparison(float((served - own).norm() / own.norm()), int(agrees))
