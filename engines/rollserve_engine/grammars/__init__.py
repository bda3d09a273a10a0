"""Structured output: from a request's constraint to masks over the vocabulary, by way of llguidance."""
