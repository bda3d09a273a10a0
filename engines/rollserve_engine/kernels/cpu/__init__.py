"""Kernels that LLVM compiles for the CPU at hand when a model loads.

Every output is summed in one fixed order, so a row's result is the same to the last bit whatever else is in the batch
and however many threads run.
"""
