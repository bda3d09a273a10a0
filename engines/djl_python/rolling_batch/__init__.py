"""Only `Token` is here: a rolling batcher of the user's own is not supported."""
