"""Folders, the Hub and Google Cloud Storage behind one fetcher."""

from .fetcher import Fetcher, default_cache_dir

__all__ = ["Fetcher", "default_cache_dir"]
