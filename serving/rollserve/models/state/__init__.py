"""What the management API has changed, kept in `state_dir` so that it outlasts the server."""
