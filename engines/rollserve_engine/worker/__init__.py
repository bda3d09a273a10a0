"""The worker process. It needs only the standard library until it loads a back end."""
