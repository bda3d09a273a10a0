"""The matrix product over quantized weights, which stay at their stored width and are unpacked in registers."""
