"""Handlers, which serve an `Invoke`: a user's model.py, or the built-in service."""
