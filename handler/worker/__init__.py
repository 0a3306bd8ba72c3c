"""The process that holds the model, under TorchServe or on its own."""
