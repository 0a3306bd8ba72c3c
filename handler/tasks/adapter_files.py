"""What an adapter's folder may bring besides its tensors. Serving and export read it here."""

import copy
from pathlib import Path
from typing import Any

from ..models.files import explained, load_generation_config
from ..text.generation_defaults import stop_tokens
from ..weights.configs import read_config
from .base import ModelSpec
from .loading import load_tokenizer


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json"))


def adapter_tokenizer(folder: Path, base: Any, spec: ModelSpec) -> Any:
    """The adapter's tokenizer and chat template, or the base's for either that it lacks."""
    if not has_tokenizer(folder):
        return with_template_in(folder, base)
    tokenizer = load_tokenizer(folder, spec)
    tokenizer.chat_template = tokenizer.chat_template or base.chat_template
    return tokenizer


def with_template_in(folder: Path, tokenizer: Any) -> Any:
    if (template := folder / "chat_template.jinja").is_file():
        tokenizer = copy.copy(tokenizer)
        with explained(str(template)):
            tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
    elif text := read_config(folder / "chat_template.json").get("chat_template"):
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = text
    return tokenizer


def adapter_generation_config(folder: Path, tokenizer: Any, base_config: Any, base_tokenizer: Any) -> Any:
    """It is `base_config` itself unless the adapter has its own, or its tokenizer has another end token."""
    if own := load_generation_config(folder):
        return own
    if tokenizer.eos_token_id in (None, base_tokenizer.eos_token_id):
        return base_config
    # It was trained to end with this token, and PEFT saves no generation config that says so.
    config = copy.copy(base_config)
    config.eos_token_id = sorted(stop_tokens(base_config, base_tokenizer) | {tokenizer.eos_token_id})
    return config
