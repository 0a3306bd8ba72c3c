"""The TorchServe handler, its configuration and its launcher."""
