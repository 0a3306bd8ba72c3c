"""What a task loads its model and its tokenizer with. What is incomplete is refused."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ..errors import ModelError
from ..models.files import explained
from ..models.loading import load
from ..weights.configs import CONFIG, read_config
from .base import ModelSpec

_TOKENIZER_FILES = ("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "vocab.json")
_FEWEST_TOKENS = 16


def load_model(auto_class: Any, spec: ModelSpec, may_lack: Collection[str] = (), **options: Any) -> Any:
    """The model alone, placed and quantized, with no adapter merged and its plain layers left as they are."""
    loaded = load(auto_class, replace(spec, adapters={}), may_lack, repack=False, **options)
    if loaded.quantization:
        # The caller has only the model to ask, and transformers would not count quantized weights.
        loaded.model.num_parameters = lambda *_, **__: loaded.parameter_count
    return loaded.model


def load_tokenizer(folder: Path, spec: ModelSpec) -> Any:
    files = [path for pattern in _TOKENIZER_FILES for path in folder.glob(pattern)]
    with explained(f"the tokenizer in {folder}", [*files, folder / CONFIG]):
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                folder, trust_remote_code=spec.settings.trust_remote_code
            )
            # Some faults in its config show only when it is used.
            tokenizer("a")
        except (OSError, TypeError, ValueError):
            if files:
                raise
            tokenizer = None
    if tokenizer is None or _is_made_up(tokenizer, folder):
        raise ModelError(
            f"{folder} holds no tokenizer. Add its files with tokenizer.save_pretrained(folder)."
        )
    # A processor's template, which transformers gives to the processor alone.
    if not (folder / "chat_template.jinja").is_file():
        template = read_config(folder / "chat_template.json").get("chat_template")
        tokenizer.chat_template = template or tokenizer.chat_template
    if isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _is_made_up(tokenizer: Any, folder: Path) -> bool:
    """With no files to read, transformers gives some model types a vocabulary of special tokens alone."""
    if any((folder / name).is_file() for name in (*tokenizer.vocab_files_names.values(), "tokenizer.json")):
        return False
    return len(tokenizer) - len(tokenizer.all_special_ids) < _FEWEST_TOKENS
