"""The tasks that answer from one forward pass."""
