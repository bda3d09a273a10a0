"""A model's worker processes: starting, scaling and replacing them."""
