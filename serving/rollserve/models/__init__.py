"""The models of a server: where they are found, and their life from load to unload."""
