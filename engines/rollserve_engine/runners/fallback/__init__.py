"""The runner for every other model: transformers' own forward and cache, in a padded batch."""
