"""Where each weight of a transformers checkpoint lies in a GGUF file. Start at `locate.locate_weights`."""
