"""Pruning checkpoints, budgeting caches and exporting models."""
