"""What each step computes, and where in the cache. It handles ids and counts, and no tensors."""
