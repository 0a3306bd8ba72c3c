"""Taggers."""

from .task import TokenClassification

__all__ = ["TokenClassification"]
