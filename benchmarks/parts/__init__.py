"""The parts of a run. Each measures one thing and adds its samples to the results."""
