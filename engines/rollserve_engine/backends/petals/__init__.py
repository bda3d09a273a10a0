"""The Petals back end, and the nodes of a private swarm. All but `export` runs in Petals' own environment."""
