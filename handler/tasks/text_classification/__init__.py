"""Sequence classifiers."""

from .task import TextClassification

__all__ = ["TextClassification"]
