"""Fast equals of the modules that decoders are made of, each recognised by what it computes."""
