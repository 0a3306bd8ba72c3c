"""The parts of the text-classification task."""
