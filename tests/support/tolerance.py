"""How close a split result must be to the unsplit one."""

TOLERANCE = 1e-4


def relative_error(actual, expected):
    """A pair of video and audio has the larger of their two errors."""
    if isinstance(expected, tuple):
        return max(relative_error(*pair) for pair in zip(actual, expected, strict=True))
    assert actual.shape == expected.shape
    return float((actual.double() - expected).abs().max() / expected.abs().max())
