"""A cache's history by frame: each token must be predicted from its own earlier features."""

import pytest
import torch

from parallel_core.caching.decision import Decider
from parallel_core.caching.frames import FrameHistories
from parallel_core.caching.signals import PLAIN
from parallel_core.comm.mesh import build_mesh
from parallel_core.layers.branch_state import StepInfo
from parallel_core.plan import Plan, split, token_ratios

FRAMES, LENGTH, TOKENS, STEPS = 7, 4, 5, 9
VIDEO, AUDIO = ("stack", 0), ("stack", 1)


def check_predictions(shares, extra_tokens):
    """Each token's feature is a line of its own over the steps, which order 1 predicts exactly."""
    plan = Plan(ulysses=len(shares), shares=shares, cache="taylorseer", cache_order=1)
    mesh, ratios = build_mesh(plan), token_ratios(plan)
    histories = FrameHistories(mesh, ratios, 1, lambda shape: shape[2] * TOKENS, True)
    decider, generator = Decider(plan, mesh.cpu_group, histories), torch.Generator().manual_seed(0)
    start, slope = torch.randn(2, 2, 2, FRAMES, TOKENS + 1, 3, generator=generator)
    skipped = []
    for step in range(STEPS):
        for prompt, first in [(prompt, first) for first in (0, 3) for prompt in (0, 1)]:
            frames = [(2 * step + first + index) % FRAMES for index in range(LENGTH)]
            features = (start + step * slope)[prompt][:, frames]
            video, audio = features[:, :, 1:].flatten(1, 2), features[:, :, 0]
            video = torch.cat([video, video[:, :extra_tokens]], 1)
            video = video[:, split(video.shape[1], ratios)[mesh.tokens.rank]]

            positions = tuple(zip(frames, (1.0, 2.0, 2.0, 1.0), strict=True))
            branch = (prompt, tuple(frames))
            info = StepInfo(0, step, -step, branch, 0.0, STEPS, (positions, positions), prompt)
            signature = ((torch.Size([2, 16, LENGTH, TOKENS, 1]), torch.float32),)
            cache, skip = decider.decide(info, signature, PLAIN, None, bool)
            for name, feature in {VIDEO: video, AUDIO: audio}.items():
                if skip:
                    torch.testing.assert_close(cache.predict(name), feature, rtol=0, atol=1e-4)
                else:
                    cache.record(name, feature)
            skipped += [step] * skip
    return skipped


@pytest.mark.parametrize("shares", [(1,), (1, 3, 2)])
def test_windows_that_move_and_wrap_get_their_own_frames_features(ranks, shares):
    for skipped in ranks(len(shares), check_predictions, shares, 0):
        assert skipped == [step for step in (3, 4, 6, 7) for _ in range(4)]


def test_tokens_beside_the_frames_are_not_taken_for_frames(ranks):
    """Only one rank has more tokens than it should, and no window here stays where it was."""
    assert ranks(3, check_predictions, (1, 1, 1), 1) == [[]] * 3
