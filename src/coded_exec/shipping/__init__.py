"""What runs on a worker. It is light to import."""
