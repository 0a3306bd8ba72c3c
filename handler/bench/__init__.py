"""The load generator behind `marula bench` and scripts/bench. It needs no torch."""
