"""`marula eval`: which of several models does best on held-out data, as it would be served."""
