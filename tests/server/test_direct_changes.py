"""What a node changes in a loaded model itself takes effect, or is refused by name."""

import os
import shutil

import pytest
from safetensors.torch import load_file, save_file

from comfy_server import PromptFailed
from support.features import with_node
from support.gguf_models import gguf_pair
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, FALLS_BACK, LAST, STOCK, auto, sequence, workflow_of

full = pytest.mark.full
needs_files = pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI records no loader")
WAN = workflow_of("wan-small")
RANDOM = with_node("LateNoise", start=1, prompt=-1)
KINDS = ("forward", "hook", "class", "activation", "appended", "removed", "as many attributes")
ORDERS = {"before": [STOCK, LAST], "after": [STOCK], "ours": []}


@pytest.fixture(autouse=True)
def two_cards(hardware):
    hardware(1, 1)


def changed_stock(server, workflow, plain=WAN):
    """The loader's model may have changed for good, so it is dropped afterwards."""
    unchanged, changed = server.stock(plain), server.stock(workflow)
    assert relative_error(changed, unchanged) > 10 * TOLERANCE
    server.reset()
    return changed


def link_to(graph, node_type):
    return next([key, 0] for key, node in graph.nodes.items() if node["class_type"] == node_type)


@pytest.mark.parametrize(
    ("kind", "order"),
    [
        ("forward", "before"),
        *(
            pytest.param(kind, order, marks=full)
            for kind in KINDS
            for order in ("before", "ours")
            if (kind, order) != ("forward", "before")
        ),
    ],
)
def test_a_change_around_the_later_calls(server, kind, order):
    plain = WAN.but(lora=0.8)
    workflow = plain.but(model=with_node("ChangesAroundCalls", kind=kind, below_sigma=0.9))
    stock = server.stock(workflow)
    assert relative_error(stock, server.stock(plain)) > 10 * TOLERANCE
    with pytest.raises(PromptFailed, match="cannot follow ChangesAroundCalls, which"):
        server.sample(workflow, *ORDERS[order], sequence(2))
    for _ in range(2):  # The second run begins in ComfyUI.
        latent = server.sample(workflow, *ORDERS[order], FALLS_BACK, auto())
        assert relative_error(latent, stock) < TOLERANCE
        assert "ChangesAroundCalls" in server.status()["run"]["reason"]
    assert server.error(plain, *ORDERS[order], auto()) < TOLERANCE


@full
@needs_files
@pytest.mark.parametrize("kind", ["activation", "method"])
def test_a_lasting_change_before_our_nodes(server, kind):
    workflow = WAN.but(model=with_node("ChangesForGood", kind=kind))
    stock = changed_stock(server, workflow)
    with pytest.raises(PromptFailed, match="cannot follow ChangesForGood, which"):
        server.sample(workflow, STOCK, LAST, sequence(2))
    latent = server.sample(workflow, STOCK, LAST, FALLS_BACK, auto())
    assert relative_error(latent, stock) < TOLERANCE


@full
@needs_files
def test_a_method_of_the_loaders_model_that_is_replaced_only_while_sampling(server):
    workflow = WAN.but(model=with_node("ShiftsTimeWhileSampling"))
    changed_stock(server, workflow)
    for split in (sequence(2), auto()):
        with pytest.raises(PromptFailed, match=r"ShiftsTimeWhileSampling.*Put that node after"):
            server.sample(workflow, STOCK, LAST, split)
    assert server.error(workflow, STOCK, auto()) < TOLERANCE


@full
@pytest.mark.parametrize("order", ["before", "ours"])
@pytest.mark.parametrize(("kind", "split"), [("schedule", CFG), ("schedule and patch", auto())])
def test_sigmas_that_are_put_into_the_model_itself(server, kind, split, order):
    workflow = WAN.but(model=with_node("ChangesForGood", kind=kind))
    stock = changed_stock(server, workflow)
    assert relative_error(server.sample(workflow, *ORDERS[order], split), stock) < TOLERANCE
    assert len(server.last_reports()) == 2


@full
@needs_files
def test_no_false_alarm_once_stock_takes_another_runs_layer_off(server):
    server.latent(server.graph(WAN.but(model=with_node("ActsOnTheNetwork", kind="layer"))))
    for _ in range(2):
        latent = server.sample(WAN, STOCK, sequence(2))
        assert relative_error(latent, server.latent(server.graph(WAN))) < TOLERANCE


@full
@needs_files
def test_a_node_before_ours_that_calls_a_layer_between_steps(server):
    """It holds the loader's layer, which gives stock's result only if no LoRA changes it."""
    workflow = WAN.but(model=with_node("SteersByTheHead"))
    stock = changed_stock(server, workflow)
    assert relative_error(server.sample(workflow, STOCK, LAST, sequence(2)), stock) < TOLERANCE
    for split in (sequence(2), auto()):
        with pytest.raises(PromptFailed, match=r"lacks this run's LoRAs\. Put SteersByTheHead"):
            server.sample(workflow.but(lora=0.8), STOCK, LAST, split)
    assert server.error(WAN.but(lora=0.8), STOCK, sequence(2)) < TOLERANCE


@full
def test_methods_that_a_pack_has_put_back_are_no_change(server):
    workflow = WAN.but(model=with_node("ChangesForGood", kind="restored"), lora=0.8)
    assert server.error(workflow, STOCK, LAST, auto()) < TOLERANCE
    assert len(server.last_reports()) == 2


def in_fp32(server):
    """Weights that need no conversion stay in the file's mapping while ComfyUI runs them."""
    weights = load_file(server.models / server.file(WAN.family))
    name = "diffusion_models/wan to write to.safetensors"
    if not (server.models / name).exists():
        save_file({key: weight.float() for key, weight in weights.items()}, server.models / name)
    return WAN.but(file=name)


@needs_files
@pytest.mark.parametrize(
    ("how", "owner"),
    [
        ("in place", "DistriLoadModel"),
        *(pytest.param(how, "DistriLoadModel", marks=full) for how in ("loaded", "swap", "drop")),
        *(pytest.param(how, "UNETLoader", marks=full) for how in ("in place", "drop")),
    ],
)
def test_a_weight_that_changes_while_the_model_stays_in_comfyui(server, how, owner):
    plain = in_fp32(server)
    random, order = plain.but(model=RANDOM), [STOCK] if owner == "UNETLoader" else []

    def results(split):
        before = server.latent(graph := server.graph(random, split))
        loader = link_to(graph, owner if split else "UNETLoader")
        server.probe("EditsBiasAside", keeping=graph, model=loader, how=how)
        return before, *(server.latent(server.graph(each, split)) for each in (random, plain))

    stock = results(None)
    assert relative_error(stock[1], stock[0]) > 10 * TOLERANCE
    server.reset()
    for ours, expected in zip(results([*order, auto()]), stock, strict=True):
        assert relative_error(ours, expected) < TOLERANCE
    assert "head.head.bias" in server.status()["run"]["warning"]


@full
@needs_files
@pytest.mark.parametrize("what", ["file", "weight"])
def test_auto_finishes_with_a_model_of_the_gguf_pack_that_has_changed(server, what):
    first, other = (gguf_pair(server, WAN, "Q8_0", seed)[0] for seed in (0, 1))
    path = (server.models / first.file).with_name(f"changing {what}.gguf")
    shutil.copy(server.models / first.file, path)
    inputs = {"stem": path.name, "suffix": "", "dequant_dtype": "default"}
    workflow = WAN.but(model=lambda graph, _: graph.add("PackGgufLoader", **inputs))
    split = [STOCK, LAST, auto()]
    before = server.sample(workflow, *split)
    graph = server.graph(workflow, split)
    if what == "file":
        os.replace(shutil.copy(server.models / other.file, path.with_suffix(".new")), path)
    else:
        loader = link_to(graph, "PackGgufLoader")
        server.probe("EditsBiasAside", keeping=graph, model=loader, how="swap")
    ours = server.sample(workflow, FALLS_BACK, *split)
    assert path.name in server.status()["run"]["reason"]
    assert relative_error(ours, server.latent(server.graph(workflow))) < TOLERANCE
    assert (relative_error(ours, before) > 10 * TOLERANCE) == (what == "weight")
