"""Turns an image into the tokens that stand for it, and into their features, with transformers' own modules."""
