"""What a GGUF file's header says of its model. Start at `model.read_model`."""
