"""Quantization modes, and the linear layers that they install."""
