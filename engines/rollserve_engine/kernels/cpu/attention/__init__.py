"""Paged attention on a CPU: the cache, and the kernels that write and read it."""
