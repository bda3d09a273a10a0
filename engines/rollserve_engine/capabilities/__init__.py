"""Which architectures we serve, and what this machine offers. Importing it needs the standard library only."""
