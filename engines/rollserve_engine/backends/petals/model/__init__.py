"""The parts of a model that a client or a server holds, and their check against transformers. It needs no Petals."""
