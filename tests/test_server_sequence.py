"""Transformers through a real ComfyUI: sequence, patch and CFG parallel against stock."""

import json

import pytest
import torch

from comfy_server import PromptFailed
from features import with_node
from ranks import relative_error
from studio import CFG, LARGE, TOLERANCE, patch, patch_sampler, scene_of, sequence, tp

full = pytest.mark.full


def extras(**values):
    text = json.dumps(values)
    return lambda graph, prompt: graph.add("WithExtras", conditioning=prompt, extras=text)


def random(*shape):
    return {"random": shape}


def on_both(**values):
    return dict.fromkeys(["positive", "negative"], extras(**values))


def first_frame_kept(graph, latent):
    return graph.add("KeepFirstFrame", latent=latent)


def frames(count, channels=16):
    return (1, channels, count, 10, 14)  # of 35 tokens, which no degree here divides


IMAGE = {"shape": (1, 16, 13, 9)}  # also 35 tokens, once it is padded
ONCE = {"sampler": (("steps", 1), ("cfg", 1.0))}  # for those with large files
UNBATCHED = {"negative_tokens": 5}  # stock HunyuanVideo takes no batch with a mask or a reference
PADDED = {"ones": [40, 77]}
AT_ZERO = {"reference_latents_method": "index_timestep_zero"}
SCENES = {
    "pixart alpha": scene_of("pixart-alpha-small", shape=(1, 4, 70, 2)),
    "pixart sigma": scene_of("pixart-sigma-small", shape=(1, 4, 70, 2)),
    "sd3": scene_of("sd3-small", **IMAGE),
    "sd3.5": scene_of("sd35-small", **IMAGE),
    "flux, reference": scene_of(
        "flux-small", lora=0.8, **IMAGE, **on_both(reference_latents=[random(1, 16, 4, 6)])
    ),
    "flux, mask": scene_of(
        "flux-small",
        **IMAGE,
        **on_both(attention_mask=random(1, 77 + 35, 77 + 35), attention_mask_img_shape=[7, 5]),
    ),
    "flux 2, references": scene_of(
        "flux2-small",
        shape=(1, 128, 7, 5),
        **on_both(reference_latents=[random(1, 128, 3, 3), random(1, 128, 1, 3)], **AT_ZERO),
    ),
    "hunyuan, mask": scene_of(
        "hunyuan-small", shape=frames(1), positive=extras(attention_mask=PADDED), **UNBATCHED
    ),
    "hunyuan, concatenated image": scene_of(
        "hunyuan-i2v-small", shape=frames(5), **on_both(concat_latent_image=random(*frames(5)))
    ),
    "hunyuan, replaced tokens": scene_of(
        "hunyuan-small", shape=frames(5), positive=extras(guiding_frame_index=0), **UNBATCHED
    ),
    "hunyuan 1.5": scene_of(
        "hunyuan15-small",
        shape=(1, 32, 5, 7, 1),
        **on_both(
            conditioning_byt5small=random(1, 3, 1472), clip_vision_output={"vision": [1, 9, 1152]}
        ),
    ),
    "wan": scene_of("wan-small", shape=frames(5)),
    "wan, image": scene_of(
        "wan-i2v-small",
        shape=frames(5),
        **on_both(
            concat_latent_image=random(*frames(5)), clip_vision_output={"vision": [1, 257, 1280]}
        ),
    ),
    "wan 2.2, time by frame": scene_of("wan22-small", shape=frames(5, 48), latent=first_frame_kept),
    "qwen, mask and reference": scene_of(
        "qwen-small",
        **IMAGE | ONCE,
        positive=extras(
            attention_mask=PADDED, reference_latents=[random(1, 16, 1, 4, 6)], **AT_ZERO
        ),
    ),
    "lumina": scene_of("lumina-small", **IMAGE | ONCE),
    "z-image": scene_of("zimage-small", **IMAGE | ONCE),
}
# Those of one size are neighbours, so that workers keep the model open.
SPLITS = {
    "ulysses 2": (2, sequence(2)),
    "ring 2": (2, sequence(ring=2)),
    "ulysses 3": (3, sequence(3)),
    "ring 3": (3, sequence(ring=3)),
    "patch 3": (3, patch_sampler(3)),
    "hybrid": (4, sequence(2, 2)),
}


def check_split(studio, scene, workers, *split):
    assert studio.error(scene, *split) < TOLERANCE
    reports = studio.state()["reports"]
    assert [report["traffic"]["exact"]["blocking_bytes"] > 0 for report in reports] == [
        True
    ] * workers


def matrix():
    """The subset takes each scene once. The large families' policies are tested on tiny models."""
    for index, (name, scene) in enumerate(SCENES.items()):
        for split in SPLITS:
            in_subset = scene.family not in LARGE and split == list(SPLITS)[2 + index % 3]
            yield pytest.param(name, split, marks=[] if in_subset else [full])


@pytest.mark.parametrize(("name", "split"), list(matrix()))
def test_family_equals_stock(studio, rank_pool, name, split):
    if SCENES[name].family in LARGE:
        rank_pool.close()  # four workers of these need the RAM that idle ranks hold
    check_split(studio, SCENES[name], *SPLITS[split])


@full
@pytest.mark.parametrize("name", [name for name in SCENES if "," in name or "1.5" in name])
def test_what_a_scene_adds_changes_the_picture(studio, name):
    scene = SCENES[name]
    plain = scene_of(scene.family, shape=scene.shape, sampler=scene.sampler, lora=scene.lora)
    plain = plain.but(negative_tokens=scene.negative_tokens)
    assert relative_error(studio.stock(scene), studio.stock(plain)) > 10 * TOLERANCE


@pytest.mark.parametrize("second", [tp(2), CFG], ids=["tp", "cfg"])
@pytest.mark.parametrize(
    "first",
    [sequence(2), *(pytest.param(s, marks=full) for s in (sequence(ring=2), patch(2)))],
    ids=["ulysses", "ring", "patch"],
)
@pytest.mark.parametrize(
    "name", ["flux, reference", pytest.param("wan 2.2, time by frame", marks=full)]
)
def test_pairs_of_strategies(studio, name, first, second):
    check_split(studio, SCENES[name], 4, first, second)
    assert studio.calls() == [(2, 0)] * 4


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "hunyuan, mask" else [full])
        for name in SCENES
        if name not in ("flux, mask", "pixart alpha", "sd3")
    ],
)
def test_cfg_parallel_with_prompts_of_two_lengths(studio, name):
    scene = SCENES[name].but(negative_tokens=12, sampler=(("steps", 1),))
    assert studio.error(scene, CFG) < TOLERANCE
    assert studio.calls() == [(1, 0)] * 2
    assert studio.state()["rounds"] == 1  # both halves worked at once


@full
def test_a_cache_in_the_host_skips_the_same_steps_under_cfg_parallel(studio):
    def cached(graph, model):
        window = {"start_percent": 0.0, "end_percent": 1.0, "verbose": False}
        return graph.add("EasyCache", model=model, reuse_threshold=0.9, **window)

    scene = SCENES["wan"].but(negative_tokens=12, sampler=(("steps", 8),), model=cached)
    assert studio.error(scene, CFG) < TOLERANCE
    first, second = studio.calls()
    assert first == second < (8, 0)


@pytest.mark.parametrize("name", ["pixart sigma", pytest.param("flux, reference", marks=full)])
def test_stale_keys_warm_up_and_start_afresh(studio, name):
    scene = SCENES[name].but(sampler=(("steps", 4), ("denoise", 0.4)), negative_tokens=13)
    first = studio.sample(scene, patch_sampler(2, "displaced", warmup=1))
    calls = studio.calls()
    assert calls[0][0] == calls[0][1] > 0
    assert relative_error(first, studio.stock(scene)) > TOLERANCE
    assert torch.equal(studio.sample(scene, patch(2, "distrifusion", warmup=1)), first)
    assert relative_error(studio.sample(scene, CFG, patch(2, "displaced", 1)), first) < TOLERANCE
    assert studio.calls() == [(2, 2)] * 4


@full
def test_a_controlnets_residuals_are_cut_by_token_from_the_second_step_on(studio):
    """They stop short of the reference image, and the last block's is added to all tokens."""
    plain = SCENES["flux, reference"].but(lora=None)
    scene = plain.but(model=with_node("WithResiduals", tokens=35, width=512))
    check_split(studio, scene, 3, sequence(3))
    assert relative_error(studio.stock(scene), studio.stock(plain)) > 0.01


def test_more_ranks_than_heads(studio):
    check_split(studio, SCENES["hunyuan, mask"], 4, sequence(4))
    assert "there are 3, so this runs as Ulysses 2 with ring 2" in studio.server.log()


def test_another_packs_attention_override(studio):
    def nearby(locked):
        return lambda graph, model: graph.add("NearbyAttention", model=model, locked=locked)

    plain = scene_of("flux-small", **IMAGE)
    scene = plain.but(model=nearby(False))
    check_split(studio, scene, 3, sequence(3))
    assert relative_error(studio.stock(scene), studio.stock(plain)) > 0.01
    with pytest.raises(PromptFailed, match=r"override of NearbyAttention would see only.*Ulysses"):
        studio.sample(scene, sequence(ring=3))
    with pytest.raises(PromptFailed, match="override of NearbyAttention, which cannot be pickled"):
        studio.sample(plain.but(model=nearby(True)), sequence(3))
