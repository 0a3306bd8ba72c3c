"""Turns a URI into local files."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


def default_cache_dir() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("MARULA_CACHE_DIR") or Path(cache_home) / "marula")


@dataclass(frozen=True)
class Fetcher:
    cache_dir: Path = field(default_factory=default_cache_dir)
    hf_token: str | None = field(default=None, repr=False)
    pins: Mapping[str, Mapping[str, int]] = field(default_factory=dict)

    def model(self, uri: str) -> Path:
        """A local folder that holds the model or adapter at `uri`, with one set of weights."""
        if Path(uri).is_dir():
            return Path(uri)
        from huggingface_hub import snapshot_download

        repo, _, revision = uri.partition("@")
        patterns = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
        return Path(
            snapshot_download(
                repo,
                revision=revision or None,
                token=self.hf_token,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
            )
        )
