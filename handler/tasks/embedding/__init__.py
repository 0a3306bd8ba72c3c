"""Text embeddings."""

from .task import Embedding

__all__ = ["Embedding"]
