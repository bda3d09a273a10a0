"""`make gpu-check`. It needs only the standard library, so that it can say what else a machine lacks."""
