"""ControlNets that come as model patches: their networks run in the workers, within a split."""

import pytest

from comfy_server import PromptFailed
from environment import comfyui_has
from support.decoding import vae_file
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, auto, batch, offload, sequence, tp, unchanged, workflow_of

full = pytest.mark.full
on_wan = pytest.mark.skipif(
    not comfyui_has("comfy/ldm/wan/model.py", '"double_block" in patches'),
    reason="this ComfyUI's Wan calls no patch between its blocks",
)
QWEN_NODE, Z_NODE = "QwenImageDiffsynthControlnet", "ZImageFunControlnet"
WAN = workflow_of("wan-small")
SPLITS = {
    "one worker": [],
    "ulysses 2": [sequence(2)],
    "ulysses 3": [sequence(3)],
    "cfg": [CFG],
    "tp 2": [tp(2)],
}


def applying(node, kind, size, pictures=("image",), seed=0, change=None, vae=None, **inputs):
    """Return what adds `node`. Its `pictures` go with a latent of `size`."""

    def add(graph, model):
        network = graph.add("RandomModelPatch", kind=kind, seed=seed)
        if change:
            network = graph.add("ChangedModelPatch", model_patch=network, how=change)
        picture, _ = graph.add("RandomPicture", shape=size)
        links = {name: [picture, int(name == "mask")] for name in pictures}
        if vae:
            links["vae"] = graph.add("VAELoader", vae_name=vae)
        elif node != "AnimaLLLiteApply":
            links["vae"] = graph.add("SmallVae", has_frames=kind != "z-image")
        return graph.add(node, model=model, model_patch=network, **links, **inputs)

    return add


def chained(first, second):
    return lambda graph, model: second(graph, first(graph, model))


def _lllite(kind, size, pictures=("image",), end_percent=1.0, **more):
    window = {"start_percent": 0.0, "end_percent": end_percent}
    return applying("AnimaLLLiteApply", kind, size, pictures, **window, **more)


def blockwise(size="6 4", **more):
    """Wan calls its patches as Qwen-Image does, and is far smaller."""
    return WAN.but(model=applying(QWEN_NODE, "blockwise for wan", size, strength=0.7, **more))


_UNI3C = {"strength": 0.8, "start_percent": 0.0, "end_percent": 1.0}
_INPAINTING = ("image", "inpaint_image", "mask")
# Each has an image of another size than its latent. Most latents are odd, and have two patches.
WORKFLOWS = {
    "qwen": workflow_of("qwen-small", shape=(1, 16, 9, 7)).but(
        model=chained(
            applying(QWEN_NODE, "qwen, masked", "4 6", ("image", "mask"), strength=0.7),
            applying(QWEN_NODE, "qwen", "9 7", seed=1, strength=-0.4),
        )
    ),
    "z-image": workflow_of("zimage-small", shape=(1, 16, 13, 9)).but(
        model=chained(
            applying(Z_NODE, "z-image", "4 6", _INPAINTING, vae="flux.safetensors", strength=0.7),
            applying(QWEN_NODE, "z-image", "14 10", strength=0.4),
        )
    ),
    "anima": workflow_of("anima-small", shape=(1, 16, 9, 7)).but(
        model=chained(
            _lllite("lllite, masked", "4 6", ("image", "mask"), strength=0.7),
            _lllite("lllite", "9 7", end_percent=0.3, seed=1, strength=1.2),
        )
    ),
    "uni3c": WAN.but(
        model=applying("WanUni3CControlnetApply", "uni3c", "4 6", ("render_video",), **_UNI3C)
    ),
}


def _matrix():
    in_ci = {("uni3c", "ulysses 2")}
    for name in WORKFLOWS:
        for split in SPLITS:
            yield pytest.param(name, split, marks=() if (name, split) in in_ci else full)


@pytest.mark.keeps_models
@pytest.mark.parametrize(("name", "split"), list(_matrix()))
def test_each_equals_stock_and_is_split(server, name, split):
    workflow = WORKFLOWS[name]
    server.needs_nodes_of(workflow)
    if name == "z-image":
        vae_file(server, "flux")
    plain = workflow.but(model=unchanged)
    assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE
    assert server.error(workflow, *SPLITS[split]) < TOLERANCE
    reports = server.last_reports()
    if split == "cfg":  # Uni3C computes one prompt's hints for both, so they stay together.
        assert [r["most_samples"] for r in reports] == [1 + (name == "uni3c"), 1]
    elif split != "one worker":
        assert [(r["exact"], r["unsplit"]) for r in reports] == [(2, 0)] * len(reports)
        assert all(r["traffic"]["exact"]["blocking_collectives"] for r in reports)
    assert server.error(plain, *SPLITS[split]) < TOLERANCE


@pytest.mark.older
def test_the_network_travels_once_stays_and_is_never_loaded_in_comfyui(server):
    workflow = blockwise()
    expected, logged = server.stock(workflow), len(server.log())
    for _ in range(2):
        assert relative_error(server.sample(workflow, STOCK, sequence(2)), expected) < TOLERANCE
    log = server.log()[logged:]
    assert "Requested to load QwenImageBlockWiseControlNet" not in log
    assert log.count("Distri: sending a second model") == 1
    weights = 4 * (64 * 512 + 512 + 3 * (2 * 512 + 2 * (512 * 512 + 512)))
    assert [report["controlnet_bytes"] for report in server.last_reports()] == [weights] * 2


@full
@on_wan
def test_the_vae_encodes_once_for_all_ranks_and_steps(server):
    workflow = blockwise("3 5")
    expected, logged = server.stock(workflow), len(server.log())
    assert relative_error(server.sample(workflow, CFG, sequence(2)), expected) < TOLERANCE
    assert server.log()[logged:].count("encoding a picture of (1, 48, 32, 3)") == 1


@full
@pytest.mark.parametrize("change", ["paged", "fp8"])
def test_paged_and_fp8_networks_equal_stock(server, change):
    assert server.error(blockwise("3 5", change=change), sequence(2)) < TOLERANCE


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("lora", "LoRAs or patches of its own"),
        pytest.param("packed", "_Packed weights", marks=full),
    ],
)
def test_networks_that_cannot_travel_are_refused_by_name(server, change, reason):
    with pytest.raises(PromptFailed, match=f"{QWEN_NODE}: it holds a second model with {reason}"):
        server.sample(blockwise(change=change), sequence(2))


def _guide(habit):
    return WAN.but(model=applying("GuideOfAPack", "blockwise for wan", "6 4", habit=habit))


@full
@on_wan
def test_another_packs_patch_of_this_kind_equals_stock(server):
    workflow = _guide("none")
    assert relative_error(server.stock(workflow), server.stock(WAN)) > 10 * TOLERANCE
    assert server.error(workflow, CFG, sequence(2)) < TOLERANCE
    assert [(r["most_samples"], r["unsplit"]) for r in server.last_reports()] == [(1, 0)] * 4


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("counts", "keeps state from call to call"),
        pytest.param("counts in its network", "keeps state from call to call", marks=full),
        pytest.param("opens the vae", "uses the VAE's first_stage_model", marks=full),
    ],
)
@on_wan
def test_a_patch_that_does_more_than_keep_its_image_is_refused_by_name(server, habit, reason):
    with pytest.raises(PromptFailed, match=f"GuideOfAPack: it {reason}"):
        server.sample(_guide(habit), sequence(2))
    assert server.error(WAN, sequence(2)) < TOLERANCE


@full
def test_batch_parallel_equals_stock(server):
    workflow = blockwise("3 5").but(shape=(3, 16, 3, 6, 4))
    assert server.error(workflow, batch(2)) < TOLERANCE
    assert [report["most_samples"] for report in server.last_reports()] == [4, 2]


@full
def test_offload_equals_stock(server):
    assert server.error(blockwise("3 5"), sequence(2), offload(0)) < TOLERANCE
    assert all(report["streamed_bytes"] for report in server.last_reports())


@full
def test_auto_splits_the_image(server, hardware):
    hardware(1, 1)
    workflow = blockwise("3 5").but(sampler=(("cfg", 1.0),))
    assert server.error(workflow, auto()) < TOLERANCE
    assert [(r["exact"], r["unsplit"]) for r in server.last_reports()] == [(2, 0)] * 2
