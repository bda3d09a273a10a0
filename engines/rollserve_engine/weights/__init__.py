"""Sources of weights: a reader for each format of checkpoint, and the quantizers."""
