"""Measurements on one GPU, on random weights."""
