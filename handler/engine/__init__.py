"""Continuous batching for decoder-only language models."""
