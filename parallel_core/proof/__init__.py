"""A split proves itself: the workers compare it with the whole model, on a small input."""
