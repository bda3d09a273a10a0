"""The worker: the process that holds a model and generates tokens."""
