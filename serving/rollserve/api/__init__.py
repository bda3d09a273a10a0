"""The APIs: a package for each dialect, around the path to a model that they all share."""
