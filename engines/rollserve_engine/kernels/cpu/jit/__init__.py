"""The small language in which the CPU kernels are written, its compiler, and the threads that run it."""
