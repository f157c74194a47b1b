"""Feature caches: a decision which calls to skip, and a predictor of what they would give."""
