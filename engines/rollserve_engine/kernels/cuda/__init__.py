"""Triton kernels for NVIDIA GPUs. Only a load on a GPU imports these modules.

Triton compiles a kernel anew for each value of a constant, and for integers that are 1 or multiples of 16. So whatever
belongs to the model is a constant here, and whatever belongs to a step is marked `do_not_specialize`: the load then
meets every variant, and no request waits for the compiler.
"""
