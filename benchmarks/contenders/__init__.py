"""The engines under test, each behind the interface in `base`."""
