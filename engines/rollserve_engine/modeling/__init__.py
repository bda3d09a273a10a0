"""A decoder's forward pass as a list of kernel calls, built from its description and its weights.

`layers` has the parts that families share, and `families` says how each family puts them together.
"""
