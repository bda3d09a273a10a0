"""The back end for transformers checkpoints."""
