"""`distri doctor --verify`: two small models that need no download, and their calls in a worker."""
