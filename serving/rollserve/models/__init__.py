"""Models: where they are found, how their files are fetched, and which ones are being served."""
