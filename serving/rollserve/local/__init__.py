"""`rollserve.serve`: a server that belongs to a Python program. It has its own process, and so its own event loop."""
