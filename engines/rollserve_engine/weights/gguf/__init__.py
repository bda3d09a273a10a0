"""The weights of a GGUF file. Start at `reader.read_weights`."""
