"""The tables of settings, and the types of their values."""
