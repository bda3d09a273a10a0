"""A model's queues: which worker gets each request, and who takes over when that worker dies."""
