"""A document's relevance to a query, as sentence-transformers' CrossEncoder scores it."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...errors import ModelError
from ...messages import Json
from ...storage import FolderSource
from ...weights.configs import CONFIG, read_config
from ...weights.sentence_modules import SentenceModules, read_reranker
from ..activations import activation_named
from ..single_pass import require_finite


@dataclass(frozen=True)
class Reranking:
    activation: Callable[[Tensor], Tensor] = torch.sigmoid
    # It goes before the query.
    prompt: str = ""
    max_length: int | None = None
    # Why CrossEncoder's scores cannot be given. The model still classifies.
    refusal: str | None = None

    def updated_by(self, folder: Path, tokenizer: Any) -> "Reranking":
        """What the folder does not say stays as it is, so an adapter inherits from its base."""
        try:
            modules, config = read_reranker(FolderSource(folder)), read_config(folder / CONFIG)
            if not modules and _is_for_pairs(tokenizer.chat_template):
                raise ModelError("it puts a query and a document through its chat template")
            updated = self._with_modules(modules) if modules else self
            # Each release of the library kept the name in another place.
            saved = config.get("sentence_transformers")
            name = (
                (modules and modules.settings.activation_fn)
                or (isinstance(saved, dict) and saved.get("activation_fn"))
                or config.get("sbert_ce_default_activation_function")
            )
            return replace(updated, activation=activation_named(name, folder)) if name else updated
        except ModelError as error:
            return replace(self, refusal=str(error).replace(str(folder), "its folder"))

    def _with_modules(self, modules: SentenceModules) -> "Reranking":
        if modules.transformer.do_lower_case:
            raise ModelError("its sentence_bert_config.json sets do_lower_case")
        prompt = modules.prompts.get(modules.settings.default_prompt_name or "", "")
        return Reranking(self.activation, prompt, modules.transformer.max_seq_length)

    def result(self, logits: Tensor) -> Json:
        return {"relevance_score": float(self.activation(require_finite(logits[:1])))}


def _is_for_pairs(template: object) -> bool:
    """Whether it names CrossEncoder's two roles. Any other template is a leftover of the model's base."""
    return all(re.search(rf"""["']{role}["']""", str(template)) for role in ("query", "document"))
