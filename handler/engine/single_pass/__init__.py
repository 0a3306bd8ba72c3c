"""The executor for models that answer in one forward pass: classifiers, taggers and embedders."""
