"""A model must accept its inputs at another size, with all that follows the latent."""

import re

import pytest
import torch

from parallel_core import nested
from parallel_core.proof.small_inputs import small_inputs
from support.proofs import inputs_of
from support.tiny_models import TINY, TRANSFORMERS

# PixArt takes no small size, and no real ControlNet's residuals cover HunyuanVideo's reference.
RESIZABLE = [n for n in TRANSFORMERS if not re.search("^diffusers|pixart|hunyuan, everything", n)]


def _shapes(value):
    return nested.map_tensors(lambda tensor: tuple(tensor.shape), value)


@pytest.mark.parametrize(
    ("name", "sides"),
    [
        ("comfy flux, everything", (4, 2)),
        ("comfy sd3.5, one word", (10, 6)),
        ("comfy wan, time by frame", (2, 4, 2)),
    ],
)
def test_a_model_accepts_its_inputs_at_another_size(name, sides):
    model, call = TINY[name]()
    small = small_inputs(call(lambda **inputs: inputs), sides)
    assert model(**small).shape[-len(sides) :] == sides


@pytest.mark.full
@pytest.mark.parametrize("name", RESIZABLE)
def test_each_family_accepts_a_size_of_the_proofs(name):
    model, call = TINY[name]()
    small = small_inputs(inputs_of(model, call), (10, 10))
    assert nested.tensors(model(**small))[0].shape[-2:] == (10, 10)


def test_guides_and_timesteps_follow_a_video_and_its_audio_stays():
    timesteps = torch.arange(3).repeat_interleave(6 * 8).reshape(1, -1, 1)
    inputs = {
        "x": [torch.zeros(1, 128, 3, 6, 8), torch.zeros(1, 8, 6, 8)],
        "timestep": (timesteps, torch.zeros(1, 6, 1)),
        "context": torch.zeros(1, 144, 144),  # The video has as many tokens, by chance.
        "denoise_mask": torch.zeros(1, 1, 3, 6, 8),
        "keyframe_idxs": torch.zeros(1, 3, 48, 2),
        "guide_attention_entries": [{"pre_filter_count": 48}],
    }
    small = small_inputs(inputs, (3, 2))
    assert _shapes(small) == {
        "x": [(1, 128, 3, 3, 2), (1, 8, 6, 8)],
        "timestep": ((1, 18, 1), (1, 6, 1)),
        "context": (1, 144, 144),
        "denoise_mask": (1, 1, 3, 3, 2),
        "keyframe_idxs": (1, 3, 6, 2),
        "guide_attention_entries": [{"pre_filter_count": 6}],
    }
    assert small["timestep"][0].flatten().tolist() == [0] * 6 + [1] * 6 + [2] * 6


def test_a_unets_hints_and_residuals_keep_their_scales():
    inputs = {
        "x": torch.zeros(2, 4, 37, 24),
        "control": {"output": [torch.zeros(2, 8, 37, 24), None, torch.zeros(2, 8, 10, 6)]},
        nested.CONTROLNETS: [{"hint": torch.zeros(1, 3, 296, 192)}],
    }
    assert _shapes(small_inputs(inputs, (13, 8))) == {
        "x": (2, 4, 13, 8),
        "control": {"output": [(2, 8, 13, 8), None, (2, 8, 4, 2)]},
        nested.CONTROLNETS: [{"hint": (1, 3, 104, 64)}],
    }
