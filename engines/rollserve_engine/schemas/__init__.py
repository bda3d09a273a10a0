"""The requests and events that every API shares. No I/O, and the standard library only."""
