"""The one error of inference."""


class Obstacle(Exception):
    """Says what keeps some blocks from being split. The text is a predicate for "its blocks"."""
