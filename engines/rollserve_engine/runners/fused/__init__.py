"""The fast path: a decoder's layers, recorded once as a program of kernels."""
