"""Model runners: each computes one forward pass over a step's batch. `loader` picks the fastest that is right."""
