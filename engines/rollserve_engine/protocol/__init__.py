"""All that crosses the socket between the front end and a worker. Standard library only."""
