"""The classes and functions that a model.py imports from `djl_python`."""
