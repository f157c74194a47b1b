"""Set Batch Parallel through a real ComfyUI: each rank makes some of the stock pictures."""

import pytest

from comfy_server import PromptFailed
from support import features
from support.feature_caches import FLUX as CACHED_FLUX
from support.feature_caches import METHODS, small_steps
from support.features import TRANSFORMER, UNET, controlled, from_picture
from support.proofs import unproved_wan
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    AV_SHAPES,
    CFG,
    LARGE,
    SHAPES,
    STOCK,
    Workflow,
    auto,
    batch,
    devices,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
CFG_1 = (("cfg", 1.0),)


def with_pictures(workflow, count, **changes):
    return workflow.but(shape=(count, *workflow.shape[1:]), **changes)


def wan(pictures, **changes):
    return with_pictures(workflow_of("wan-small"), pictures, **changes)


def samples(server):
    """Return the size of the largest batch that each rank has computed in the last run."""
    return [report["most_samples"] for report in server.last_reports()]


@pytest.mark.quick
@pytest.mark.older
def test_five_pictures_on_three_ranks_are_stocks_with_an_ancestral_sampler(server):
    workflow = wan(5, lora=0.8, sampler=(("sampler_name", "euler_ancestral"), ("steps", 3)))
    latent = server.sample(workflow, batch(3))
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE
    assert relative_error(latent[0], latent[1]) > 0.1
    assert samples(server) == [4, 4, 2]  # Each picture has two prompts.
    for report in server.last_reports():
        assert report["exact"] == 3 and not any(report["traffic"]["exact"].values())
    run = server.status()["run"]
    assert (run["plan"], run["degrees"]["batch"]) == ("batch parallel 3", 3)
    assert run["exact"] and run["verified"] and run["warning"] is None
    assert [rank["pictures"] for rank in run["split"]] == [[0, 0.4], [0.4, 0.8], [0.8, 1]]


UNEVEN = devices("cpu, cpu", shares="1, 3")


@pytest.mark.parametrize(
    ("workflow", "split", "expected"),
    [
        pytest.param(wan(4, sampler=CFG_1), [batch(2), UNEVEN], [1, 3], id="shares"),
        pytest.param(wan(3), [batch(2), CFG], [2, 2, 1, 1], id="cfg", marks=full),
        pytest.param(wan(3, negative_tokens=5), [batch(2)], [2, 1], id="unbatched", marks=full),
        pytest.param(
            wan(3, negative_tokens=5), [CFG, batch(2)], [2, 2, 1, 1], id="paired", marks=full
        ),
        pytest.param(wan(3), [batch(2), sequence(2)], [4, 4, 2, 2], id="ulysses", marks=full),
        pytest.param(wan(3), [batch(2), sequence(ring=2)], [4, 4, 2, 2], id="ring", marks=full),
        pytest.param(wan(3, lora=0.8), [batch(2), tp(2)], [4, 4, 2, 2], id="tp", marks=full),
        pytest.param(wan(3, lora=0.8), [batch(2), offload(0)], [4, 2], id="offload", marks=full),
        pytest.param(
            controlled(Workflow(shape=(3, 4, 19, 3)), ("unet", 0, 1)),
            [batch(2), patch(2)],
            [4, 4, 2, 2],
            id="patch, and a hint for each picture",
            marks=full,
        ),
        pytest.param(
            controlled(with_pictures(features.FLUX, 3), ("flux", 0, 1)),
            [batch(2), sequence(2)],
            [4, 4, 2, 2],
            id="ulysses, and a hint for each picture",
            marks=full,
        ),
        pytest.param(
            from_picture(Workflow(shape=(3, 4, 19, 3)), masked=True),
            [batch(2)],
            [4, 2],
            id="a mask for each picture",
            marks=full,
        ),
        pytest.param(
            workflow_of("wan-humo-small", shape=(3, 16, 3, 6, 4)),
            [batch(2)],
            [4, 2],
            id="no policy",
            marks=full,
        ),
    ],
)
def test_it_composes_with_the_other_splits(server, workflow, split, expected):
    assert server.error(workflow, *split) < TOLERANCE
    assert samples(server) == expected


@full
@pytest.mark.parametrize("family", [name for name in SHAPES | AV_SHAPES if name not in LARGE])
def test_each_family_keeps_its_pictures_separate(server, family):
    workflow = with_pictures(workflow_of(family), 3, sampler=CFG_1)
    if family.startswith("minimax"):
        pytest.skip("ComfyUI's MiniMax H3 takes one picture at a time")
    assert server.error(workflow, batch(2)) < TOLERANCE
    assert samples(server) == [2, 1]


def _features():
    for name, workflow in sorted((UNET | TRANSFORMER).items(), key=lambda item: item[1].family):
        if name == "context windows":
            continue  # Along a video's frames, ComfyUI's own windows take only one picture.
        marks = [] if name in ("block run twice", "batch clamp") else full
        yield pytest.param(name, with_pictures(workflow, 3), id=name, marks=marks)


@pytest.mark.parametrize(("name", "workflow"), list(_features()))
def test_feature_equals_stock(server, name, workflow):
    if workflow.lora or "hook" in name or name == "merge":
        features.provide_files(server)
    server.needs_nodes_of(workflow)
    assert server.error(workflow, STOCK, batch(2)) < TOLERANCE
    first, second = samples(server)
    # NAG relates a picture's two prompts, and those stay on one rank.
    mixes_pictures = name == "batch clamp"
    assert first == 6 if mixes_pictures else first == 2 * second
    assert ("may mix the pictures" in (server.status()["run"]["warning"] or "")) == mixes_pictures


@pytest.mark.parametrize(
    ("method", "negative_tokens", "split"),
    [
        ("first_block", 77, [batch(3)]),
        pytest.param("teacache", 77, [batch(2), sequence(2)], marks=full),
        pytest.param("taylorseer", 77, [batch(2)], marks=full),
        pytest.param("first_block", 5, [batch(2), CFG], marks=full),
    ],
)
def test_a_cache_decides_as_on_one_worker(server, method, negative_tokens, split):
    """Only the last picture changes too much to be skipped, and only under the negative prompt."""

    def restless(graph, model):
        return graph.add("RestlessNegative", model=small_steps(graph, model))

    workflow = with_pictures(CACHED_FLUX, 3, model=restless, negative_tokens=negative_tokens)
    alone = server.sample(workflow, METHODS[method])
    expected = server.last_reports()[0]["skipped_steps"]
    assert relative_error(server.sample(workflow, METHODS[method], *split), alone) < TOLERANCE
    skipped = [report["skipped_steps"] for report in server.last_reports()]
    if CFG in split:  # The two prompts are separate calls, and each decides for itself.
        assert expected and skipped == [expected, [], expected, []]
    else:
        assert skipped == [expected] * len(skipped)


@full
def test_stale_keys_are_those_of_each_ranks_own_pictures(server):
    workflow = Workflow(shape=(3, 4, 19, 3), sampler=(("steps", 4),))
    stale = patch(2, "displaced", warmup=0)
    expected = server.sample(workflow, stale)
    assert relative_error(expected, server.stock(workflow)) > 10 * TOLERANCE
    assert relative_error(server.sample(workflow, stale, batch(2)), expected) < TOLERANCE
    assert [report["stale"] for report in server.last_reports()] == [3] * 4


@full
def test_each_latent_of_a_list_is_shared_out(server):
    def in_threes(graph, latent):
        return graph.add("RebatchLatents", latents=latent, batch_size=3)

    workflow = wan(5, latent=in_threes)
    server.needs_nodes_of(workflow)
    expected, found = (
        server.latent(server.graph(workflow, split, reports=False)) for split in (None, [batch(2)])
    )
    assert [len(latent) for latent in found] == [3, 2]
    for ours, stock in zip(found, expected, strict=True):
        assert relative_error(ours, stock) < TOLERANCE
    assert [rank["pictures"] for rank in server.status()["run"]["split"]] == [[0, 0.5], [0.5, 1]]


@full
def test_context_windows_along_the_batch_are_shared_out(server):
    workflow = Workflow(shape=(7, 4, 9, 3), model=features.windows(dim=0))
    server.needs_nodes_of(workflow)
    assert server.error(workflow, batch(2)) < TOLERANCE
    assert samples(server) == [4, 2]


def test_with_too_few_pictures_the_run_is_right_and_says_what_to_use(server):
    assert server.error(wan(2, sampler=CFG_1), batch(3)) < TOLERANCE
    assert samples(server) == [1, 1, 0]
    run = server.status()["run"]
    assert "2 pictures for batch parallel 3, so 1 of the 3 cards idles" in run["warning"]
    assert "use sequence parallel" in run["warning"] and "CFG" not in run["warning"]
    assert server.log().count("1 of the 3 cards idles") == 1
    assert run["split"][2]["pictures"] == [1, 1]

    assert server.error(wan(1), batch(3)) < TOLERANCE
    assert samples(server) == [2, 0, 0]
    assert "use CFG parallel or sequence parallel" in server.status()["run"]["warning"]


# One norm of a block in the middle acts as a motion module does, across the batch.
MIXING = """
norm = network.blocks[2].norm2
norm.forward = lambda x: type(norm).forward(norm, x + x.roll(1, 0) / 2)
"""
# The same norm takes the batch for the three frames of a video.
FRAMES = """
norm = network.blocks[2].norm2
norm.forward = lambda x: type(norm).forward(norm, x.unflatten(0, (-1, 3))).flatten(0, 1)
"""


@pytest.mark.parametrize(
    ("ffn_dim", "change", "cause"),
    [
        pytest.param(1216, MIXING, r"differs from the whole model's by \d", id="mixing"),
        pytest.param(1280, FRAMES, "given a part of its batch, .* raised", id="frames", marks=full),
    ],
)
def test_a_model_that_mixes_pictures_is_refused_by_name(server, ffn_dim, change, cause):
    workflow = with_pictures(unproved_wan(server, ffn_dim, change), 3)
    message = (
        f"Batch parallel 3 on WanModel has failed its proof: .*{cause}.* Use sequence parallel"
    )
    with pytest.raises(PromptFailed, match=message):
        server.sample(workflow, batch(3))
    assert server.status()["run"]["verified"] is False


@full
def test_auto_takes_the_next_plan_for_a_model_that_mixes_pictures(server, hardware):
    hardware(1, 1)
    workflow = with_pictures(unproved_wan(server, 1344, MIXING), 4)
    assert relative_error(server.sample(workflow, auto()), server.sample(workflow)) < TOLERANCE
    server.sample(workflow, auto())
    run = server.status()["run"]
    assert run["degrees"]["batch"] == 1 and len(run["split"]) == 2
    assert "Batch parallel 2 has failed its proof" in run["reason"]


@full
def test_a_patch_that_relates_the_prompts_still_has_its_pictures_shared(server):
    workflow = with_pictures(UNET["nag"], 3)
    server.needs_nodes_of(workflow)
    assert server.error(workflow, batch(2), CFG) < TOLERANCE
    assert samples(server)[::2] == [4, 2]  # The other two ranks had only the first attempt.
    assert "NAGuidance may mix the prompts" in server.status()["run"]["warning"]


@pytest.mark.parametrize("degree", [0, 17])
def test_a_bad_degree_is_refused(server, degree):
    def linked(graph, model):
        value = graph.add("PrimitiveInt", value=degree)
        return graph.add("DistriSetBatchParallel", model=model, degree=value)

    with pytest.raises(PromptFailed, match=f"degree is {degree}. Use a whole number from 1 to 16"):
        server.sample(wan(2, model=linked))
