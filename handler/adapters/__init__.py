"""Reading, checking and applying LoRA adapters."""
