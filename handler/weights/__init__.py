"""Safetensors headers, sharding, and what kind of model a folder holds."""
