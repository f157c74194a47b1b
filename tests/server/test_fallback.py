"""Auto finishes every run that stock would: with a smaller plan, or in ComfyUI, and says why."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfy_server import PromptFailed
from support import features
from support.features import SD15, with_node
from support.gguf_models import gguf_pair
from support.processes import eventually
from support.quantised import quantised
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    FALLS_BACK,
    LAST,
    STOCK,
    auto,
    cache,
    devices,
    offload,
    sequence,
    workflow_of,
)

full = pytest.mark.full
IN_COMFYUI = "stock ComfyUI"
WAN = workflow_of("wan-small", lora=0.8)
NO_CFG = (("cfg", 1.0),)
RANDOM = with_node("LateNoise", start=1, prompt=-1)
# This sampler keeps earlier predictions, and draws noise of its own.
WITH_STATE = (("steps", 4), ("sampler_name", "dpmpp_2m_sde"))


@pytest.fixture(autouse=True)
def two_cards(hardware):
    hardware(1, 1)


def host(server):
    return server.request("/testing/fallback")


def check_fallback(server, workflow, split, cause, plan=IN_COMFYUI, like=None):
    """Check that the result is stock's, and that the log, the line and the status tell why.

    Stock runs the workflow `like`, if it cannot open this one's file.
    """
    stock, earlier = server.stock(like or workflow), len(server.log())
    assert relative_error(server.sample(workflow, FALLS_BACK, *split), stock) < TOLERANCE
    status, line = server.status(), host(server)["line"]
    run = status["run"]
    assert (run["plan"], run["exact"], run["running"]) == (plan, True, False)
    assert status["last_error"] is None
    assert re.search(cause, run["reason"]) and re.search(cause, run["warning"])
    assert any(re.search(cause, w) and w in server.log()[earlier:] for w in run["warnings"])
    assert line["text"].startswith(plan) and re.search(cause, line["text"])
    steps = dict(workflow.sampler).get("steps", 2)
    assert [step["step"] for step in run["steps"]] == [*range(steps)]
    return run


def check_plain_run(server, workflow, *split, warnings=()):
    assert server.error(workflow, *split, auto()) < TOLERANCE
    run = server.status()["run"]
    assert len(server.last_reports()) == len(run["split"]) == 2
    assert len(run["warnings"]) == len(warnings) and all(w in run["warning"] for w in warnings)
    assert (host(server)["private_bytes"], host(server)["counted_bytes"]) == (0, 0)


def check_changes_stock(server, workflow):
    plain = server.stock(workflow.but(model=WAN.model))
    assert relative_error(server.stock(workflow), plain) > 10 * TOLERANCE


@pytest.mark.older
def test_a_run_goes_on_in_comfyui_and_the_next_plain_one_is_split(server):
    plain = WAN.but(sampler=WITH_STATE)
    workflow = plain.but(model=with_node("LateNoise", start=2, prompt=-1))
    check_changes_stock(server, workflow)
    for _ in range(2):
        check_fallback(server, workflow, [auto()], "LateNoise.*random numbers")
    assert server.log().count("Auto chose") == 1  # The second run has not tried the workers.
    assert host(server)["counted_bytes"] >= host(server)["private_bytes"] > 0
    assert not any(server.state(server.graph(workflow, [auto()]))["workers_hold"])
    check_plain_run(server, plain)
    with pytest.raises(PromptFailed, match=r"does not support .*LateNoise"):
        server.sample(workflow, sequence(2))


@pytest.mark.older
def test_a_model_that_cannot_be_taken_over_is_passed_on(server):
    def unknown(graph, _):
        file = server.file(WAN.family).partition("/")[2]
        loaded = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
        return graph.add("OfUnknownOrigin", model=loaded) if TELLS_FILES else loaded

    workflow = WAN.but(model=unknown, lora=None)
    split = [LAST, devices("cpu, cpu"), auto(), offload(50), cache("taylorseer")]
    run = check_fallback(server, workflow, split, "which file")
    for title in ("Set Devices", "Set Offload", "Set Feature Cache"):
        assert f"{title} has no effect." in run["warning"]
    assert len(host(server)["line"]["nodes"]) == 4
    for without_auto in (split[:2], [*split[:2], sequence(2)], [*split[:3], sequence(2)]):
        with pytest.raises(PromptFailed, match="which file"):
            server.sample(workflow, *without_auto)


@pytest.mark.parametrize("before", [[], ["OfUnknownOrigin"]], ids=["taken over", "passed on"])
def test_a_lora_that_fits_no_layer_stays_an_error(server, before):
    lora = {"lora_name": server.lora("sd3-small"), "strength_model": 1.0}
    workflow = WAN.but(model=with_node("LoraLoaderModelOnly", **lora))
    with pytest.raises(PromptFailed, match="no layer in common"):
        server.sample(workflow, STOCK, *((node, {}) for node in before), auto())


def test_a_cancel_and_an_error_of_stock_still_end_the_run(server):
    with pytest.raises(PromptFailed, match="interrupted"):
        server.sample(WAN.but(model=with_node("CancelsInTheHost")), auto())
    assert "fallen back" not in server.log()

    def broken(graph, model):
        model = graph.add("LateNoise", model=model, start=0, prompt=-1)
        return graph.add(
            "RunInEachAttention",
            model=model,
            code="assert 'server' not in __import__('sys').modules, 'of stock'",
        )

    with pytest.raises(PromptFailed, match="of stock"):
        server.sample(WAN.but(model=broken), auto())


@full
@pytest.mark.parametrize(
    "order",
    [[STOCK], [STOCK, LAST], [], [LAST]],
    ids=["after", "before", "ours, after", "ours, before"],
)
@pytest.mark.parametrize(
    ("node", "inputs"),
    [
        ("ActsOnTheNetwork", {"kind": "weight wrapper"}),
        ("ActsOnTheNetwork", {"kind": "injection"}),
        ("ActsOnTheNetwork", {"kind": "layer"}),
        ("ChangesWhileSampling", {"kind": "hook"}),
        ("ChangesWhileSampling", {"kind": "layer"}),
        ("ChangesWhileSampling", {"kind": "weight"}),
        ("CachesAroundCalls", {}),
        ("HoldsALayer", {}),
    ],
)
def test_a_node_that_acts_on_the_network_itself(server, node, inputs, order):
    workflow = WAN.but(model=with_node(node, **inputs))
    check_changes_stock(server, workflow)
    # Nothing records who has changed a weight, so only the remedy lists the nodes that may have.
    cause = "modulation" if inputs.get("kind") == "weight" else node
    assert node in check_fallback(server, workflow, [*order, auto()], cause)["warning"]
    check_plain_run(server, WAN, *(entry for entry in order if entry == STOCK))


@full
@pytest.mark.parametrize("order", [[STOCK], [STOCK, LAST]], ids=["after", "before"])
@pytest.mark.parametrize("key", ["blocks.0.ffn.forward", "_forward"])
def test_replaced_code_follows_the_model_into_comfyui(server, key, order):
    def replaced(graph, model):
        return graph.add("HalvesAMethod", model=RANDOM(graph, model), key=key)

    workflow = WAN.but(model=replaced)
    assert relative_error(server.stock(workflow), server.stock(WAN.but(model=RANDOM))) > 1e-3
    check_fallback(server, workflow, [*order, auto()], "LateNoise")
    check_plain_run(server, WAN, STOCK)


@full
def test_a_node_that_calls_a_blocks_layer_at_each_step(server):
    workflow = WAN.but(model=with_node("CallsALayerAtEachStep"))
    check_changes_stock(server, workflow)
    check_fallback(server, workflow, [auto()], "CallsALayerAtEachStep")


@full
@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI makes no such copies")
def test_a_node_that_needs_a_copy_of_the_model(server):
    workflow = WAN.but(model=with_node("ActsOnTheNetwork", kind="copy"))
    check_fallback(server, workflow, [auto()], "A copy of the model for ActsOnTheNetwork")


@full
@pytest.mark.older
def test_a_node_that_reads_merged_weights_leaves_the_run_to_the_workers(server):
    workflow = WAN.but(model=with_node("ReadsMergedWeights"))
    check_changes_stock(server, workflow)
    check_plain_run(server, workflow, FALLS_BACK)
    assert re.search("fallen back.*ReadsMergedWeights", server.log())


@full
@pytest.mark.parametrize("prompt", [-1, 1])
@pytest.mark.parametrize("hooks", [False, True])
def test_prompts_that_cfg_parallel_has_paired_run_in_stocks_order(server, prompt, hooks):
    workflow = (features.hooked(WAN) if hooks else WAN).but(negative_tokens=5, sampler=WITH_STATE)
    workflow = workflow.but(model=with_node("LateNoise", start=1, prompt=prompt))
    check_changes_stock(server, workflow)
    check_fallback(server, workflow, [auto()], "LateNoise")
    assert "Auto chose CFG parallel" in server.log()
    check_plain_run(server, WAN)


@full
@pytest.mark.older
def test_weights_stay_in_the_file_until_a_hook_lora_writes_to_them(server):
    weights = load_file(server.models / server.file(WAN.family))
    name = "diffusion_models/wan in fp32.safetensors"
    save_file({key: weight.float() for key, weight in weights.items()}, server.models / name)
    server.lora(WAN.family)
    plain = WAN.but(file=name, lora=None)
    check_fallback(server, plain.but(model=RANDOM), [auto()], "LateNoise")
    assert host(server)["counted_bytes"] > host(server)["private_bytes"] == 0
    hooked = features.hooked(plain, keyframes=True)
    check_fallback(server, hooked.but(model=RANDOM), [auto()], "LateNoise")
    check_plain_run(server, hooked.but(sampler=NO_CFG))


@full
@pytest.mark.older
@pytest.mark.parametrize("hooks", [False, True])
def test_a_gguf_model_stays_quantised_in_comfyui(server, hooks):
    plain, dense = gguf_pair(server, features.hooked(WAN) if hooks else WAN, "Q8_0")
    workflow, like = plain.but(model=RANDOM), dense.but(model=RANDOM)
    check_fallback(server, workflow, [auto()], "LateNoise", like=like)
    size = (server.models / plain.file).stat().st_size
    assert host(server)["private_bytes"] < size / 2 < host(server)["counted_bytes"]
    latent = server.sample(plain, auto())
    assert relative_error(latent, server.stock(dense)) < TOLERANCE
    assert host(server)["counted_bytes"] == 0


@full
@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI's models are all passed on")
def test_a_model_of_the_gguf_pack_runs_in_comfyui(server):
    in_gguf, dense = gguf_pair(server, WAN.but(lora=None), "Q8_0")
    inputs = {"stem": in_gguf.file.partition("/")[2], "suffix": "", "dequant_dtype": "default"}

    def loaded(graph, _):
        return RANDOM(graph, graph.add("PackGgufLoader", **inputs))

    workflow, like = WAN.but(model=loaded, lora=None), dense.but(model=RANDOM)
    check_fallback(server, workflow, [LAST, auto()], "LateNoise", like=like)
    assert "Auto chose" in server.log()


@full
@pytest.mark.parametrize("loader", [[], [STOCK]], ids=["ours", "stock"])
@pytest.mark.parametrize("kind", ["scaled fp8", "scaled e5m2", "nvfp4"])
def test_a_quantised_file_runs_in_comfyui(server, kind, loader):
    workflow = quantised(server, kind).but(model=RANDOM, lora=0.8)
    check_fallback(server, workflow, [*loader, auto()], "LateNoise")


@full
@pytest.mark.older
def test_comfyui_streams_what_its_card_cannot_hold(server):
    workflow = WAN.but(model=lambda graph, model: graph.add("Streams", model=RANDOM(graph, model)))
    check_fallback(server, workflow, [auto()], "LateNoise")
    assert host(server)["counted_bytes"] < host(server)["private_bytes"] / 2
    check_plain_run(server, WAN)


@full
@pytest.mark.older
def test_a_model_is_saved_with_its_loras(server):
    def saved(name, split):
        def save(graph, model):
            graph.add("ModelSave", model=model, filename_prefix=name)
            return model

        server.run(server.graph(WAN.but(model=save), split))
        return load_file(max((server.base / "output").glob(f"{name}_*")))

    ours, stock = saved("ours", [auto()]), saved("stock", None)
    tolerance = 1e-3 if TELLS_FILES else 1e-6  # Later releases round each weight as they save it.
    torch.testing.assert_close(ours, stock, check_dtype=False, rtol=0, atol=tolerance)


@full
@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI has no causal Wan")
def test_a_sampler_that_keeps_the_models_keys_and_values(server):
    def sample(graph, inputs):
        return graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise", noise_seed=7),
            guider=graph.add("BasicGuider", model=inputs["model"], conditioning=inputs["positive"]),
            sampler=graph.add("SamplerARVideo", num_frame_per_block=3),
            sigmas=graph.add("ManualSigmas", sigmas="1, 0.5, 0"),
            latent_image=inputs["latent_image"],
        )

    name, config = "diffusion_models/causal wan.safetensors", {"transformer": {"causal_ar": True}}
    weights = load_file(server.models / server.file(WAN.family))
    save_file(weights, server.models / name, {"config": json.dumps(config)})
    workflow = WAN.but(file=name, custom=sample)
    assert server.error(workflow, FALLS_BACK, auto()) < TOLERANCE
    assert "init_kv_caches" in server.status()["run"]["reason"]


@full
@pytest.mark.skipif(not TELLS_FILES, reason="an older ComfyUI's trainer has other inputs")
def test_a_lora_is_trained_as_stock_trains_it(server):
    def train(graph, inputs):
        defaults = {
            name: options.get("default") or (options.get("options") or [False])[0]
            for name, (_, options) in server.inputs_of("TrainLoraNode").items()
        }
        given = {"model": graph.add("Seeded", model=inputs["model"]), "steps": 2, "seed": 1}
        given |= {"positive": inputs["positive"], "training_dtype": "fp32", "lora_dtype": "fp32"}
        given |= {"latents": features.picture(graph, features.SD3, "latent"), "rank": 2}
        return graph.add("LoraAsLatent", lora=graph.add("TrainLoraNode", **defaults | given))

    assert server.error(features.SD3.but(custom=train), FALLS_BACK, auto()) < TOLERANCE
    assert "TrainLoraNode" in server.status()["run"]["reason"]


@full
@pytest.mark.parametrize(
    "workflow",
    [
        features.controlled(SD15, ("unet", 0, 1), ("unet", 0, 0.8), steps=3),
        features.controlled(SD15, ("lora", 0, 1), ("unet", 0, 1), steps=3).but(lora=0.8),
        features.controlled(features.SD3, ("sd35", 0, 1), steps=3).but(lora=0.8),
    ],
    ids=["two", "control-lora first", "sd3.5"],
)
def test_controlnets_follow_the_model_into_comfyui(server, workflow):
    is_unet = workflow.family == SD15.family
    noise = (
        with_node("LateNoiseInUNet", start=1)
        if is_unet
        else with_node("LateNoise", start=1, prompt=-1)
    )
    check_fallback(server, workflow.but(model=noise), [auto()], "LateNoise")
    assert server.log().count("fallen back") == 1
    assert server.error(workflow, auto()) < TOLERANCE
    assert len(server.last_reports()) == 2


@full
@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "fp8_e5m2"])
def test_the_host_takes_the_dtypes_that_stock_would(server, dtype):
    plain = WAN.but(weight_dtype=dtype)
    check_fallback(server, plain.but(model=RANDOM), [auto()], "LateNoise")
    check_plain_run(server, plain)


@full
def test_cfg_parallel_comes_before_one_worker(server, hardware):
    hardware(1, 1, 1, 1)
    workflow = WAN.but(model=with_node("NeedsAllHeads"), shape=(1, 16, 3, 12, 12))
    check_changes_stock(server, workflow)
    split = [devices("cpu, cpu, cpu, cpu"), auto()]
    for _ in range(2):
        check_fallback(server, workflow, split, "Distri worker", plan="CFG parallel")
        assert len(server.last_reports()) == 2
    assert server.log().count("Auto chose") == 3


def failing(how, marker=""):
    return WAN.but(model=with_node("FailsAtSecondStep", how=how, marker=marker), sampler=NO_CFG)


def test_what_fails_only_beside_other_workers_runs_on_one(server):
    check_fallback(server, failing("beside a peer"), [auto()], "no such device", plan="no split")
    assert len(server.last_reports()) == 1


@full
@pytest.mark.parametrize(
    ("how", "cause"),
    [("in a worker", "no such device"), ("memory", "out of memory"), ("death", "worker 0")],
)
def test_what_fails_in_every_worker_is_paid_for_once(server, how, cause):
    workflow = failing(how)
    check_fallback(server, workflow, [auto()], cause)
    attempts = server.log().count("Auto chose")
    check_fallback(server, workflow, [auto()], cause)
    assert server.log().count("Auto chose") == attempts > 1
    # After a lack of memory, runs of that size do without CUDA graphs, and say so.
    lasting = ["an earlier run was short of memory"] if how == "memory" else []
    check_plain_run(server, WAN.but(sampler=NO_CFG), warnings=lasting)


@full
@pytest.mark.parametrize("how", ["death", "memory"])
def test_a_failure_that_does_not_recur_leaves_the_run_split(server, how, tmp_path):
    stock = server.stock(failing(how))
    latent = server.sample(failing(how, str(tmp_path / "has failed")), FALLS_BACK, auto())
    assert relative_error(latent, stock) < TOLERANCE
    status = server.status()
    assert len(status["run"]["split"]) == len(server.last_reports()) == 2
    assert "gone on with new workers" in status["run"]["warning"]
    assert status["last_error"] is None


@full
def test_where_stock_fails_too_its_error_shows_and_nothing_is_remembered(server):
    for attempts in (1, 2):
        with pytest.raises(PromptFailed, match="a fault in ComfyUI"):
            server.sample(failing("everywhere"), auto())
        assert len(re.findall("Auto chose (Ulysses|ring|tensor)", server.log())) == attempts


@full
def test_a_hang_gets_no_second_try_of_its_plan(server, tmp_path):
    workflow = failing("hang", str(tmp_path / "has hung"))
    stock = server.stock(failing("hang"))
    check_plain_run(server, WAN.but(sampler=NO_CFG))
    server.set_variable("DISTRI_HANG_SECONDS", "15")
    assert relative_error(server.sample(workflow, FALLS_BACK, auto()), stock) < TOLERANCE
    run = server.status()["run"]
    assert run["plan"] == "no split" and "hangs" in run["reason"]


@full
def test_stopping_the_workers_still_ends_the_run(server, tmp_path):
    prompt = server.submit(server.graph(failing("hang", str(tmp_path / "has hung")), [auto()]))
    eventually((tmp_path / "has hung").exists, 120)
    server.request("/distri/stop", {})
    with pytest.raises(PromptFailed, match="The workers were stopped"):
        server.wait(prompt)
    assert "were stopped" in server.status()["last_error"]["message"]


@full
def test_workers_that_cannot_start(server):
    server.request("/distri/stop", {})
    server.set_variable("PYTHONHOME", "no such folder")
    check_fallback(server, WAN, [auto()], "worker")


@full
def test_a_run_that_began_with_a_cache_stays_approximate(server):
    workflow = WAN.but(model=with_node("LatePatch", start=5), sampler=(("steps", 7),))
    latent = server.sample(workflow, FALLS_BACK, auto(), cache("taylorseer"))
    run = server.status()["run"]
    assert torch.isfinite(latent).all() and any(step["skipped"] for step in run["steps"])
    assert (run["plan"], run["exact"], len(run["steps"])) == (IN_COMFYUI, False, 7)
    assert "Set Feature Cache has no effect" in run["warning"]
