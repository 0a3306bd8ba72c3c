"""Folders, the Hub and Google Cloud Storage behind one fetcher."""

from .cache import Cache, default_cache_dir
from .fetcher import Fetcher
from .source import FolderSource, Source

__all__ = ["Cache", "Fetcher", "FolderSource", "Source", "default_cache_dir"]
