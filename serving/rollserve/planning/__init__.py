"""From settings, a checkpoint and a machine to a plan of what would run, or to findings."""
