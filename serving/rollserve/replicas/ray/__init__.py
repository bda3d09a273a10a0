"""The second launcher: Ray places the workers on the nodes of a cluster."""
