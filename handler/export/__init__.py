"""Merging, casting and quantizing a model into a new folder."""
