"""Runs a private Petals swarm, for `rollserve swarm`."""
