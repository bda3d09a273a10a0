"""A Gemma, a mixture and a hybrid at real widths, on GGUF files of random weights."""
