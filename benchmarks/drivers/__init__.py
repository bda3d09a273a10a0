"""Programs that run as child processes. Some run in the peers' environment, so they import little."""
