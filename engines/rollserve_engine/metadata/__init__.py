"""What can be known of a model and of this machine without loading either. Standard library only at import."""
