"""The Python that a model's workers run in: the server's own, the user's, or an environment built for the model."""
