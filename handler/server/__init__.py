"""The gateway and its back ends."""
