"""Fast equals of the operations that a model spends its time in."""
