"""A GGUF file as a checkpoint, with the tokenizer that it holds."""
