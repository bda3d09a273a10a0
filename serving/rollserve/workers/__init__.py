"""A model's workers: starting, feeding, scaling and replacing them."""
