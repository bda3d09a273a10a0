"""Speculative decoding: draft tokens, proposed by prompt lookup or by a draft model."""
