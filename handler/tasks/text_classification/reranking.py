"""A document's relevance to a query, as sentence-transformers' CrossEncoder scores it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import ModelError
from ...messages import Json
from ...storage import FolderSource
from ...text.sentence_chat import SentenceChat
from ...weights.configs import CONFIG, read_config
from ...weights.sentence_modules import SentenceModules, read_reranker
from ..activations import activation_named
from ..single_pass import require_finite


@dataclass(frozen=True)
class Reranking:
    activation: Callable[[Tensor], Tensor] = torch.sigmoid
    modules: SentenceModules | None = None
    max_length: int | None = None
    # Set if a pair goes through the chat template.
    chat: SentenceChat | None = None
    # An adapter may mend either one alone, with its own modules or its own template.
    modules_fault: str | None = None
    template_fault: str | None = None

    def updated_by(self, folder: Path, tokenizer: Any, model_type: str) -> "Reranking":
        """What the folder does not say stays as it is, so an adapter inherits from its base."""
        try:
            updated = self._with_files(folder)
        except ModelError as error:
            return replace(self, modules_fault=str(error).replace(str(folder), "its folder"))
        settings = updated.modules.transformer if updated.modules else None
        chat = SentenceChat.of(settings, tokenizer, model_type)
        max_length = (settings and settings.max_seq_length) or tokenizer.model_max_length
        fault = chat.fault_with("query", "document") if chat else None
        return replace(updated, max_length=int(max_length), chat=chat, template_fault=fault)

    def _with_files(self, folder: Path) -> "Reranking":
        modules, config = read_reranker(FolderSource(folder)), read_config(folder / CONFIG)
        if modules and modules.transformer.do_lower_case:
            raise ModelError("its sentence_bert_config.json sets do_lower_case")
        updated = Reranking(self.activation, modules) if modules else self
        # Each release of the library kept the name in another place.
        saved = config.get("sentence_transformers")
        name = (
            (modules and modules.settings.activation_fn)
            or (isinstance(saved, dict) and saved.get("activation_fn"))
            or config.get("sbert_ce_default_activation_function")
        )
        return replace(updated, activation=activation_named(name, folder)) if name else updated

    @property
    def refusal(self) -> str | None:
        """Why CrossEncoder's scores cannot be given. The model still classifies."""
        remedy = "Give it one for the roles query and document, or none if it was trained on plain pairs"
        return self.modules_fault or (self.template_fault and f"{self.template_fault}. {remedy}")

    @property
    def prompt(self) -> str:
        """It goes before the query, or in a system message."""
        return self.modules.prompt() if self.modules else ""

    def result(self, logits: Tensor) -> Json:
        return {"relevance_score": float(self.activation(require_finite(logits[:1])))}
