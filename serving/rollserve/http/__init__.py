"""HTTP transport: listeners, limits, keys, bodies and streaming. It knows no API."""
