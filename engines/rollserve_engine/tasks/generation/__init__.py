"""Generation in plain mode: transformers' `generate()` runs the model, and the engine's sampler picks the tokens."""
