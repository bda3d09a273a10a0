"""Time rollserve against its peers: `python -m benchmarks --help`."""
