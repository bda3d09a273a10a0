"""The APIs: a package for each dialect, and the way to a model that they all share."""
