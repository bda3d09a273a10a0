"""Runs an embedding model or a cross-encoder on the CPU kernels: transformers' own code, over packed weights."""
