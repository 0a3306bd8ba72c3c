"""Tools that run a model over a file of rows, with no server."""
