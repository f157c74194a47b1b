"""What compression does to the pictures of a trained model, on two real ranks."""

import pytest

from picture_quality import measure

LEAST_DB = {"4bit": 55, "residual": 48}
MOST_BYTES = {"4bit": 0.27, "residual": 0.15}


@pytest.mark.parametrize("pictures", [1, pytest.param(4, marks=pytest.mark.full)])
def test_the_trained_unet_in_two_bands_and_8_steps(ranks, pictures):
    found, _ = ranks(2, measure, list(LEAST_DB), 8, pictures)
    for name, quality in found.items():
        assert LEAST_DB[name] <= min(quality.psnr) < 80  # An exact split is far above that.
        assert 0.1 < quality.share_of_bytes <= MOST_BYTES[name]
