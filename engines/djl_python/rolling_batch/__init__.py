"""Only `Token` is here: a user's own `RollingBatch` class is not supported."""
