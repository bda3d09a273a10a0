"""The front end: HTTP, settings and the care of workers. It never imports torch."""
