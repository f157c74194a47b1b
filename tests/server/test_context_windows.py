"""The feature caches under ComfyUI's context windows, which may move from step to step."""

import pytest

from support.audio_video import guided
from support.feature_caches import small_steps, steps
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, cache, sequence, tp, workflow_of

full = pytest.mark.full
STEPS = 12
METHODS = {
    "taylorseer": cache("taylorseer"),
    "teacache": cache("teacache", 0.5),
    "first_block": cache("first_block", 0.5),
}


def windowed(family, schedule, shape, **changes):
    """Return a workflow of 9 frames in windows of 4, with ComfyUI's frame before each window."""
    inputs = {
        **{"context_length": 4, "context_overlap": 1, "context_schedule": schedule, "dim": 2},
        **{"context_stride": 1, "closed_loop": False, "fuse_method": "pyramid", "freenoise": False},
        **{"cond_retain_index_list": "", "split_conds_to_windows": False},
        **{"latent_retain_index_list": "", "causal_window_fix": True},
        **changes,
    }

    def model(graph, model):
        return graph.add(
            "ContextWindowsManual", model=small_steps(graph, model), **inputs | changes
        )

    return workflow_of(family, shape=(1, shape[0], 9, *shape[1:]), model=model, **steps(STEPS))


# Each frame has 5 tokens, so no rank's share of a window ends with a frame.
WAN = {
    schedule: windowed("wan-small", schedule, (16, 10, 2))
    for schedule in ("standard_static", "standard_uniform", "looped_uniform")
}
OTHERS = {
    "hunyuan": windowed("hunyuan-small", "looped_uniform", (16, 10, 2)),
    "ltx": windowed("ltx23-small", "standard_uniform", (128, 5, 1)),
}


def skipped(server):
    return [report["skipped_steps"] for report in server.last_reports()]


def sample(server, workflow, *split):
    """Return the error against uncached stock sampling, and the steps with skipped windows."""
    server.needs_nodes_of(workflow)
    return server.error(workflow, *split), set(skipped(server)[0])


@pytest.mark.parametrize(
    ("schedule", "method"),
    [
        pytest.param(schedule, method, marks=[] if (index, method) == (0, "taylorseer") else full)
        for index, schedule in enumerate(["looped_uniform", "standard_uniform"])
        for method in METHODS
    ],
)
def test_moving_windows_skip_as_static_ones_do(server, schedule, method):
    static_error, static_steps = sample(server, WAN["standard_static"], METHODS[method])
    error, skipped_steps = sample(server, WAN[schedule], METHODS[method])
    assert skipped_steps == static_steps and len(skipped_steps) >= 5
    # A frame's features also depend on its place in a window, which a prediction cannot know.
    assert TOLERANCE < static_error < error < 0.005


@full
@pytest.mark.parametrize(
    ("name", "method", "split"),
    [
        ("wan", "first_block", [sequence(3)]),
        ("wan", "teacache", [CFG]),
        ("hunyuan", "teacache", [sequence(2), tp(2)]),
        ("ltx", "taylorseer", [sequence(2)]),
    ],
)
def test_every_split_and_a_second_run_skip_as_one_worker_does(server, name, method, split):
    workflow = (OTHERS | {"wan": WAN["standard_uniform"]})[name]
    alone = server.sample(workflow, METHODS[method])
    (expected,) = skipped(server)
    assert len(set(expected)) >= 5
    assert relative_error(server.sample(workflow, METHODS[method]), alone) == 0
    assert relative_error(server.sample(workflow, METHODS[method], *split), alone) < TOLERANCE
    assert {tuple(own) for own in skipped(server)} == {tuple(expected)}


@full
def test_a_neutral_cache_equals_stock(server):
    error, skipped_steps = sample(server, WAN["looped_uniform"], cache("teacache", 0), sequence(2))
    assert error < TOLERANCE and not skipped_steps


@full
def test_per_block_says_that_it_cannot_follow_the_windows(server):
    server.sample(WAN["looped_uniform"], cache("taylorseer", per_block=True))
    assert "since per_block is on. Use a static schedule" in server.log()


@full
def test_a_window_with_one_of_ltxs_guides_skips_too(server):
    plain = windowed("ltx23-small", "looped_uniform", (128, 5, 1))
    found = []
    for workflow in (plain, plain.but(custom=guided(1.0))):
        error, _ = sample(server, workflow, METHODS["taylorseer"], sequence(2))
        found.append((error, server.last_reports()[0]["skipped"]))
    (plain_error, plain_calls), (error, calls) = found
    assert calls == plain_calls > 0 and TOLERANCE < error < 1.2 * plain_error
