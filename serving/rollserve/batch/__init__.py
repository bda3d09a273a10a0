"""Runs a file of requests through a model, with no server in between."""
