"""ControlNets in the workers, TorchCompileModel, the 8-bit transport and the early start."""

import shutil

import pytest
import torch

import random_models
from comfy_server import ComfyServer, PromptFailed
from conftest import HELPERS
from families import FAMILIES
from features import SD3, SD15, SDXL, controlled, guided, with_node
from ranks import relative_error
from studio import CFG, LAST, STOCK, TOLERANCE, Studio, auto, offload, patch, sequence, tp

full = pytest.mark.full
ONE = controlled(SD15, ("unet", 0, 1))


def control_bytes(studio):
    return [report["control_bytes"] for report in studio.last_reports()]


def received(studio):
    return studio.last_reports()[0]["traffic"]["exact"]["blocking_bytes"]


@full
def test_a_controlnet_is_split_like_the_unet(studio):
    studio.sample(SD15, patch(3))
    alone = received(studio)
    assert studio.error(ONE, patch(3)) < TOLERANCE
    studio.sample(ONE, patch(3))
    whole = control_bytes(studio)[0]
    assert whole > 0 and 1.2 * alone < received(studio) < 1.7 * alone
    studio.sample(ONE, tp(2))
    assert all(0 < held < 0.65 * whole for held in control_bytes(studio))


@full
@pytest.mark.parametrize(
    ("scene", "split"),
    [
        pytest.param(controlled(SDXL, ("union", 0, 1)), [patch(3)], id="union"),
        pytest.param(controlled(SDXL, ("union, depth", 0, 1)), [CFG, patch(2)], id="typed union"),
        pytest.param(ONE.but(negative_tokens=400), [CFG], id="unbatched"),
        pytest.param(ONE.but(shape=(2, 4, 19, 5)), [CFG, patch(2)], id="batch"),
        pytest.param(ONE, [patch(2), offload(0)], id="offload"),
        pytest.param(ONE, [auto()], id="auto"),
    ],
)
def test_controlnets_in_the_workers_equal_stock(studio, scene, split):
    studio.needs_nodes_of(scene)
    logged = len(studio.server.log())
    latent = studio.sample(scene, *split)
    assert all(control_bytes(studio)) and "run in ComfyUI" not in studio.server.log()[logged:]
    assert relative_error(latent, studio.stock(scene)) < TOLERANCE


@full
def test_a_stale_run_is_exact_for_one_step_where_a_controlnet_starts_or_ends(studio):
    scene = controlled(SD15, ("unet", 0.3, 0.7), steps=8)
    studio.sample(scene, patch(2, "displaced", warmup=0))
    assert [(r["exact"], r["stale"]) for r in studio.last_reports()] == [(3, 5)] * 2


@full
@pytest.mark.parametrize(
    ("scene", "reason"),
    [
        (controlled(SD15, ("unet", 0, 1), ("t2i", 0, 1)), "there is no policy for a T2IAdapter"),
        (controlled(SD15, ("shuffle", 0, 1)), "one averages over the whole picture"),
        (ONE.but(model=with_node("HalfControl")), "a node wraps the model"),
    ],
    ids=["mixed chain", "shuffle", "wrapper"],
)
def test_other_controlnets_stay_in_the_host_and_the_log_says_why(studio, scene, reason):
    logged = len(studio.server.log())
    latent = studio.sample(scene, patch(2))
    assert f"on one card, because {reason}" in studio.server.log()[logged:]
    assert relative_error(latent, studio.stock(scene)) < TOLERANCE


@full
@pytest.mark.parametrize("second", [[], [patch(2)]], ids=["stock", "split"])
def test_one_controlnet_serves_both_models_of_a_guider(studio, second):
    file = studio.file("sd15-small", name="negative", seed=1).partition("/")[2]

    def negative_model(graph):
        ours = any(node["class_type"].startswith("Distri") for node in graph.nodes.values())
        model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
        for node, inputs in second * ours:
            model = graph.add(node, model=model, **inputs)
        return model

    links = {"positive": "positive", "negative": "negative", "model_negative": negative_model}
    guider = guided("DualModelGuider", cfg=2.0, **links).custom
    scene = controlled(SD15.but(custom=guider), ("unet", 0, 1))
    studio.needs_nodes_of(scene)
    latent = studio.sample(scene, STOCK, patch(2))
    assert all(control_bytes(studio))
    assert relative_error(latent, studio.stock(scene)) < TOLERANCE


@full
def test_a_union_type_that_the_model_lacks_gets_comfyuis_own_error(studio):
    with pytest.raises(PromptFailed, match="ProMax"):
        studio.sample(controlled(SDXL, ("union, tile", 0, 1)), patch(2))


@full
def test_an_idle_controlnet_stays_while_there_is_room(studio, limit):
    def two_passes(graph, inputs):
        return graph.add("KSampler", **inputs | {"latent_image": ONE.custom(graph, inputs)})

    studio.sample(ONE.but(custom=two_passes), patch(2))
    report = studio.last_reports()[0]
    assert report["control_bytes"] > 0
    limit(report["memory"]["held"] - report["control_bytes"] // 2)
    studio.sample(SD15, patch(2))
    assert control_bytes(studio) == [0, 0]
    limit(2.5 * report["control_bytes"])
    assert studio.error(ONE, patch(2)) < TOLERANCE
    assert "over a third of a worker's memory" in studio.server.log()


def test_a_controlnet_that_comfyui_pages_is_rebuilt_alike(monkeypatch):
    random_models.import_comfy()
    paging = pytest.importorskip("comfy.memory_management")
    from parallel_core.comfyui.controlnet import build, config_of

    config = FAMILIES["sdxl-small"].config | {
        "hint_channels": 3,
        "dtype": torch.float16,
        "cast": None,
    }
    network = build(config)
    monkeypatch.setattr(paging, "aimdo_enabled", True)
    assert config_of(network, None)["num_head_channels"] == 64
    network.middle_block[1].transformer_blocks[0].attn1.heads += 1
    assert not config_of(network, None)


@full
@pytest.mark.older
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_torch_compile_model_compiles_the_workers_blocks(studio):
    compiled = SD3.but(model=with_node("TorchCompileModel", backend="inductor"))
    for order in ([], [STOCK, LAST]):
        latent = studio.sample(compiled, *order, sequence(2))
        assert all(report["compiled"] > 0 for report in studio.last_reports())
        assert relative_error(latent, studio.stock(SD3)) < TOLERANCE
    studio.sample(SD3, sequence(2))
    assert not any(report["compiled"] for report in studio.last_reports())


@full
def test_eight_bit_is_opt_in_and_labelled(studio):
    name, inputs = sequence(2)
    latent = studio.sample(SD3, (name, inputs | {"eight_bit": True}))
    assert studio.status()["run"]["exact"] is False
    assert TOLERANCE < relative_error(latent, studio.stock(SD3)) < 0.05


@full
@pytest.mark.older
def test_workers_start_before_the_prompts_are_encoded_and_only_once(tmp_path):
    with ComfyServer(tmp_path / "base", ["--cpu"], HELPERS) as server:
        studio = Studio(server)
        scene = SD3.but(positive=lambda graph, link: graph.add("LogsEncoding", conditioning=link))
        assert studio.error(scene, CFG, sequence(ring=1, ulysses=2)) < TOLERANCE
        log = server.log()
    assert log.count("Distri: starting workers") == 1
    assert log.index("starting workers on cpu, cpu, cpu, cpu") < log.index("encoding a prompt")
