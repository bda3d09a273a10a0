"""What answers an `Invoke`: a user's model.py, or a built-in task."""
