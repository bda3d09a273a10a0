"""The arithmetic of a forward pass: compiled for the CPU, or in plain torch for any device."""
