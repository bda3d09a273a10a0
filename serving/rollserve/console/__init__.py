"""The console: a page for watching and trying a server in a browser."""
