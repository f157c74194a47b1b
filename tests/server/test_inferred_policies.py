"""Models that have no written policy, through the real server."""

from dataclasses import replace

import pytest
from safetensors.torch import save_file

import random_models
from comfy_server import PromptFailed
from environment import comfyui_has
from parallel_core.cli.main import main
from support.features import with_node
from support.other_models import OTHERS
from support.quantised import check_convrot_minimax
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    STOCK,
    auto,
    cache,
    offload,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
NO_CFG = (("cfg", 1.0),)
# HuMo has no written policy. Without audio it is a plain Wan, and with audio it regroups tokens.
HUMO = workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6), sampler=NO_CFG, lora=0.8)
FLUX = workflow_of("flux-small", sampler=NO_CFG)


def with_extras(extras):
    return lambda graph, prompt: graph.add("WithExtras", conditioning=prompt, extras=extras)


AUDIO = with_extras('{"audio_embed": {"random": [1, 3, 8, 5, 1280]}}')


@pytest.fixture
def hide(server):
    """`hide()` hides the written policies until the test ends."""
    yield lambda mistaken=False: server.probe("HidePolicies", hide=True, mistaken=mistaken)
    server.probe("HidePolicies", hide=False, mistaken=False)


def check_split(server, workflow, *split, says="splits the tokens in"):
    assert server.error(workflow, *split) < TOLERANCE
    reports = server.last_reports()
    assert len(reports) > 1 and all(r["traffic"]["exact"]["blocking_bytes"] for r in reports)
    assert server.status()["run"]["verified"] is True
    assert f"has no written policy. The inferred one {says}" in server.log()


def test_an_unknown_class_is_split_once_it_is_proved(server, capsys):
    check_split(server, HUMO, STOCK, sequence(2))
    server.sample(HUMO.but(shape=(1, 16, 2, 6, 6)), STOCK, sequence(2))
    assert server.log().count("opened wan-humo-small") == 1  # Another size loads nothing anew.
    whole = server.last_reports()[0]["memory"]["held"]
    check_split(server, HUMO, STOCK, tp(2))
    assert server.last_reports()[0]["memory"]["held"] < whole - 5e6

    saved = server.base / "user/distri/inferred/HumoWanModel.json"
    assert main(["doctor", "--policy", str(saved)]) == 0
    assert 'follow={"freqs": along(IMAGE, 1)}' in capsys.readouterr().out


def test_auto_infers_a_policy(server, hardware):
    hardware(1, 1)
    check_split(server, HUMO, auto())


@full
@pytest.mark.parametrize(
    ("family", "split"),
    [
        *(("flux-small", split) for split in ([sequence(ring=3)], [tp(2), offload(50)], [auto()])),
        *((name, [sequence(2)]) for name in ("sd35-small", "hunyuan-small", "krea2-small")),
        *((name, [tp(2)]) for name in ("pixart-sigma-small", "wan-i2v-small", "anima-small")),
        *((name, [sequence(2)]) for name in ("anima-small", "ltx23-small", "minimax-small")),
    ],
    ids=lambda value: value if isinstance(value, str) else value[0][0],
)
def test_a_family_whose_policy_is_hidden_equals_stock(server, hardware, hide, family, split):
    hardware(1, 1)
    hide()
    check_split(server, workflow_of(family, sampler=NO_CFG, lora=0.8), *split)


def stable_audio_3(server):
    """Its innermost forward has other names than most, and its latent is `[B, C, L]`."""
    if not comfyui_has("comfy/model_base.py", "class StableAudio3"):
        pytest.skip("this ComfyUI has no Stable Audio 3")
    sizes = {"io_channels": 256, "embed_dim": 384, "global_cond_dim": 768, "cond_token_dim": 768}
    sizes |= {"local_add_cond_dim": 257, "project_cond_tokens": True}
    other = OTHERS["Stable Audio"]
    weights = replace(other, config=other.config | sizes).build().state_dict()
    from comfy.ldm.audio.embedders import NumberConditioner

    seconds = random_models.random_weights(NumberConditioner(768).state_dict())
    weights = {f"model.model.{name}": weight for name, weight in weights.items()}
    weights |= {f"conditioner.conditioners.seconds_total.{n}": w for n, w in seconds.items()}
    name = "checkpoints/stable-audio-3.safetensors"
    (server.models / name).parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, server.models / name)
    # The family only gives the text its width.
    return workflow_of("sd15-small", file=name, shape=(1, 256, 45), sampler=NO_CFG)


@full
@pytest.mark.parametrize("split", [sequence(3), tp(2)], ids=["ulysses", "tp"])
def test_an_audio_model_from_a_stock_loader(server, split):
    check_split(server, stable_audio_3(server), STOCK, split)


@full
def test_int8_weights_are_cut_by_an_inferred_policy(server, hide):
    hide()
    check_convrot_minimax(server, tp(2))
    assert "has no written policy" in server.log() and server.status()["run"]["verified"] is True


@full
def test_beside_cfg_parallel(server):
    check_split(server, HUMO.but(sampler=(), negative_tokens=5), sequence(2), CFG)


@full
def test_a_later_call_with_a_further_argument_widens_the_policy(server, hide):
    hide()
    masked = with_extras('{"attention_mask": {"ones": [3, 5]}}')
    check_split(
        server, workflow_of("hunyuan-small", negative_tokens=5, negative=masked), sequence(2)
    )
    assert server.log().count("The inferred one splits") == 2
    assert [report["unsplit"] for report in server.last_reports()] == [0, 0]


@full
def test_a_later_call_that_cannot_be_split_runs_whole(server):
    assert server.error(HUMO.but(sampler=(), negative=AUDIO), sequence(2)) < TOLERANCE
    assert "does not cover a call, as the blocks of blocks regroup their tokens" in server.log()
    assert [(r["exact"], r["unsplit"]) for r in server.last_reports()] == [(2, 2)] * 2


@full
def test_attention_alone_is_split_only_if_the_planner_expects_a_gain(server, hardware):
    workflow = HUMO.but(positive=AUDIO)
    hardware(1, 1, attention=1e4)
    check_split(server, workflow, sequence(2), says="splits attention alone, by heads, since")
    hardware(1, 1, link=1e3)
    with pytest.raises(PromptFailed, match=r"regroup their tokens.* no faster.* Use tensor"):
        server.sample(workflow, sequence(2))
    with pytest.raises(PromptFailed, match=r"Only the attention of HumoWanModel.* Use Ulysses"):
        server.sample(workflow, sequence(ring=2))


@pytest.mark.parametrize("split", [sequence(2), pytest.param(auto(), marks=full)], ids=str)
def test_a_split_of_the_tokens_that_fails_its_proof_falls_back(server, hardware, hide, split):
    hardware(1, 1, attention=1e4)
    hide(mistaken=True)
    assert server.error(FLUX, split) < TOLERANCE
    assert "alone, by heads, since a split of its tokens has failed its proof" in server.log()
    assert len(server.last_reports()) == 2 and server.status()["run"]["verified"] is True


@full
def test_a_split_of_the_tokens_that_ends_a_worker_falls_back(server, hardware):
    hardware(1, 1, attention=1e4)
    change = """
import os
norm = network.blocks[0].norm2
def forward(x):
    return type(norm).forward(norm, x) if x.shape[1] == 45 else os._exit(1)
norm.forward = forward
"""
    workflow = HUMO.but(model=with_node("ChangeInWorkers", code=change))
    (server.base / "user/distri/verdicts.json").unlink(missing_ok=True)
    server.sample(workflow, sequence(2))
    assert "alone, by heads, since a split of its tokens has failed its proof" in server.log()
    assert "a worker died or hung" in server.log() and server.status()["run"]["verified"] is True


@full
def test_a_cache_needs_a_written_policy(server):
    with pytest.raises(PromptFailed, match="HumoWanModel") as failure:
        server.sample(HUMO, sequence(2), cache("teacache"))
    assert failure.value.node_type == "DistriFeatureCache"
