"""Gets a model's files and its Python environment onto this machine."""
