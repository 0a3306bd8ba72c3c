"""What `marula verify` compares a task with: the same files, run by transformers, PEFT or diffusers."""
