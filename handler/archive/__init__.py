"""Writing, reading and verifying .mar archives."""
