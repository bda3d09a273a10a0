"""One server of `rollserve swarm`: `fused` runs our kernels behind Petals' protocol, and `stock` is Petals' own."""
