"""How a checkpoint's weights are quantized, and the memory that they will take."""
