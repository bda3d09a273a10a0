"""The worker's side of `Invoke` jobs: loading a handler, and calling it."""
