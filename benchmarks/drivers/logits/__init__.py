"""Scripts that save an engine's logits for some passages, over the whole vocabulary, which no HTTP API gives."""
