"""A client for each place that files come from."""
