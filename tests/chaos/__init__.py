"""`make chaos`: mixed traffic against a real server whose workers are killed, frozen and rescaled."""
