"""The one failure that the benchmark reports without a traceback."""


class BenchmarkError(Exception):
    """A contender could not be set up or did not do the work asked of it, so no figure can be quoted."""
