"""ControlNets run in the workers where they can, and otherwise stay in ComfyUI."""

import pytest
import torch

import random_models
from comfy_server import PromptFailed
from families import FAMILIES
from support.features import SD15, SDXL, controlled, guided, with_node
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, auto, offload, patch, tp

full = pytest.mark.full
ONE = controlled(SD15, ("unet", 0, 1))


def control_bytes(server):
    return [report["controlnet_bytes"] for report in server.last_reports()]


def received(server):
    return server.last_reports()[0]["traffic"]["exact"]["blocking_bytes"]


@full
def test_a_controlnet_is_split_like_the_unet(server):
    server.sample(SD15, patch(3))
    alone = received(server)
    assert server.error(ONE, patch(3)) < TOLERANCE
    server.sample(ONE, patch(3))
    whole = control_bytes(server)[0]
    assert whole > 0 and 1.2 * alone < received(server) < 1.7 * alone
    server.sample(ONE, tp(2))
    assert server.status()["run"]["verified"] is True
    assert all(0 < held < 0.65 * whole for held in control_bytes(server))


@full
@pytest.mark.parametrize(
    ("workflow", "split"),
    [
        pytest.param(controlled(SDXL, ("union", 0, 1)), [patch(3)], id="union"),
        pytest.param(controlled(SDXL, ("union, depth", 0, 1)), [CFG, patch(2)], id="typed union"),
        pytest.param(ONE.but(negative_tokens=400), [CFG], id="unbatched"),
        pytest.param(ONE.but(shape=(2, 4, 19, 5)), [CFG, patch(2)], id="batch"),
        pytest.param(ONE, [patch(2), offload(0)], id="offload"),
        pytest.param(ONE, [auto()], id="auto"),
    ],
)
def test_controlnets_in_the_workers_equal_stock(server, workflow, split):
    server.needs_nodes_of(workflow)
    logged = len(server.log())
    latent = server.sample(workflow, *split)
    assert all(control_bytes(server)) and "run in ComfyUI" not in server.log()[logged:]
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE


@full
def test_a_stale_run_is_exact_for_one_step_where_a_controlnet_starts_or_ends(server):
    workflow = controlled(SD15, ("unet", 0.3, 0.7), steps=8)
    server.sample(workflow, patch(2, "displaced", warmup=0))
    assert [(r["exact"], r["stale"]) for r in server.last_reports()] == [(3, 5)] * 2


@full
@pytest.mark.parametrize(
    ("workflow", "reason"),
    [
        (controlled(SD15, ("unet", 0, 1), ("t2i", 0, 1)), "there is no policy for a T2IAdapter"),
        (controlled(SD15, ("shuffle", 0, 1)), "one averages over the whole picture"),
        (ONE.but(model=with_node("HalfControl")), "a node wraps the model"),
    ],
    ids=["mixed chain", "shuffle", "wrapper"],
)
def test_other_controlnets_stay_in_the_host_and_the_log_says_why(server, workflow, reason):
    logged = len(server.log())
    latent = server.sample(workflow, patch(2))
    assert f"on one card, because {reason}" in server.log()[logged:]
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE


@full
def test_one_that_follows_an_adapter_runs_in_the_workers(server):
    workflow = controlled(SD15, ("t2i", 0, 1), ("unet", 0, 1))
    latent = server.sample(workflow, patch(3))
    assert all(control_bytes(server)) and "1 of 2 ControlNets run in ComfyUI" in server.log()
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE


@full
@pytest.mark.parametrize("second", [[], [patch(2)]], ids=["stock", "split"])
def test_one_controlnet_serves_both_models_of_a_guider(server, second):
    file = server.file("sd15-small", name="negative", seed=1).partition("/")[2]

    def negative_model(graph):
        ours = any(node["class_type"].startswith("Distri") for node in graph.nodes.values())
        model = graph.add("CheckpointLoaderSimple", ckpt_name=file)
        for node, inputs in second * ours:
            model = graph.add(node, model=model, **inputs)
        return model

    links = {"positive": "positive", "negative": "negative", "model_negative": negative_model}
    guider = guided("DualModelGuider", cfg=2.0, **links).custom
    workflow = controlled(SD15.but(custom=guider), ("unet", 0, 1))
    server.needs_nodes_of(workflow)
    latent = server.sample(workflow, STOCK, patch(2))
    assert all(control_bytes(server))
    assert relative_error(latent, server.stock(workflow)) < TOLERANCE


@full
def test_a_union_type_that_the_model_lacks_gets_comfyuis_own_error(server):
    with pytest.raises(PromptFailed, match="ProMax"):
        server.sample(controlled(SDXL, ("union, tile", 0, 1)), patch(2))


@full
def test_an_idle_controlnet_stays_while_there_is_room(server, limit):
    def two_passes(graph, inputs):
        return graph.add("KSampler", **inputs | {"latent_image": ONE.custom(graph, inputs)})

    server.sample(ONE.but(custom=two_passes), patch(2))
    report = server.last_reports()[0]
    assert report["controlnet_bytes"] > 0
    limit(report["memory"]["held"] - report["controlnet_bytes"] // 2)
    server.sample(SD15, patch(2))
    assert control_bytes(server) == [0, 0]
    limit(2.5 * report["controlnet_bytes"])
    assert server.error(ONE, patch(2)) < TOLERANCE
    assert "over a third of a worker's memory" in server.log()


def test_a_controlnet_that_comfyui_pages_is_rebuilt_alike(monkeypatch):
    random_models.import_comfy()
    paging = pytest.importorskip("comfy.memory_management")
    from comfy.cldm.cldm import ControlNet

    from parallel_core.comfyui.controlnet_config import UNET, build, config_of

    config = FAMILIES["sdxl-small"].config | {
        "hint_channels": 3,
        "dtype": torch.float16,
        "cast": None,
        "class": UNET,
    }
    weights = dict(sorted(build(config).state_dict().items()))  # A file has them in this order.
    monkeypatch.setattr(paging, "aimdo_enabled", True)
    with torch.device("meta"):
        network = ControlNet(**config)
    network.load_state_dict(weights, assign=True)
    assert config_of(network, None)["num_head_channels"] == 64
    network.middle_block[1].transformer_blocks[0].attn1.heads += 1
    assert not config_of(network, None)
