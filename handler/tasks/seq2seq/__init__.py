"""Encoder-decoder models: translation, summaries and the like."""

from .task import Seq2Seq

__all__ = ["Seq2Seq"]
