"""Marula packages fine-tuned Hugging Face models and serves them on TorchServe and Vertex AI."""

__version__ = "0.1.0"
