"""How close a split result must be to the unsplit one."""

TOLERANCE = 1e-4


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected).abs().max() / expected.abs().max())
