"""Wire formats: bodies to typed requests, and events to text. No I/O, and the standard library only."""
