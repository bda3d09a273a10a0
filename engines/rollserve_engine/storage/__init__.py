"""What the front end and the workers keep on disk. All of it can be made again."""
