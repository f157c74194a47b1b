"""Whatever the log warns of in a run, the status has too: in each run for which it holds."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from comfy_server import PromptFailed
from support.features import WAN, guided, with_node
from support.processes import eventually
from support.proofs import NOT_FINITE_IN_A_PROOF, unproved_wan
from support.server import TELLS_FILES, Server
from support.tolerance import TOLERANCE
from support.workflows import (
    CFG,
    FALLS_BACK,
    LAST,
    STOCK,
    auto,
    batch,
    cache,
    devices,
    offload,
    patch,
    patch_sampler,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
NO_CFG = (("cfg", 1.0),)
IDLE = "CFG parallel leaves 1 of the 2 cards idle"
# An older ComfyUI's log does not mark its warnings.
_LOGGED = re.compile(r"\[WARNING\]\S* (?:Distri(?: worker \d+)?: )*(.*)")


def warnings(server, workflow, *split, graph=None):
    """Run, and return the run's warnings. Fail unless they have each of the log's."""
    earlier = len(server.log())
    server.latent(graph or server.graph(workflow, split))
    run = server.status()["run"]
    assert run["warning"] == (" ".join(run["warnings"]) or None)
    for line in _LOGGED.findall(server.log()[earlier:]):
        if not re.search("No VAE|no CLIP", line):  # A loader says so of the small checkpoints.
            assert line.strip().lower() in (run["warning"] or "").lower()
    return run["warnings"]


def with_text(texts, text):
    return [each for each in texts if text in each]


def lora_with_a_stray_key(server):
    tensors = load_file(server.models / "loras" / server.lora(WAN.family))
    tensors["diffusion_model.no_such_layer.lora_up.weight"] = torch.zeros(4, 4)
    save_file(tensors, server.models / "loras/stray.safetensors")
    return with_node("LoraLoaderModelOnly", lora_name="stray.safetensors", strength_model=0.8)


def file_with_a_stray_key(server):
    tensors = load_file(server.models / server.file(WAN.family))
    name = "diffusion_models/stray.safetensors"
    save_file(tensors | {"no_such_layer.weight": torch.zeros(4)}, server.models / name)
    return name


def test_the_status_has_every_warning_of_the_log_once(server):
    def model(graph, model):
        return graph.add("WarnsInWorkers", model=graph.add("WarnsInComfyUI", model=model, lines=1))

    shown = warnings(server, WAN.but(model=model), sequence(2), devices("cpu, cpu, cpu"))
    for text in ("A pack has found", "yet to be written", "A block has warned", "lists 3 devices"):
        assert len(with_text(shown, text)) == 1
    assert server.log().count("A block has warned") == 1
    assert server.status()["warnings"] == []


@pytest.mark.older
def test_what_was_logged_once_shows_in_each_run_for_which_it_holds(server):
    workflow = WAN.but(file=file_with_a_stray_key(server), model=lora_with_a_stray_key(server))
    split = (STOCK, LAST, sequence(2), cache("taylorseer", threshold=0.3))
    server.stock(workflow)  # ComfyUI now caches the LoRA, before any node of ours has seen it.
    for _ in range(2):
        shown = warnings(server, workflow, *split)
        assert with_text(shown, "LoraLoaderModelOnly is skipped (lora key not loaded: diffusion")
        assert with_text(shown, "unet unexpected: ['no_such_layer.weight']")
        assert with_text(shown, "taylorseer has no use for threshold")
    assert server.log().count("opened stray") == 1
    shown = warnings(server, WAN, sequence(2))
    assert not with_text(shown, "no_such_layer") and not with_text(shown, "taylorseer")


def test_a_warning_outside_any_run_lasts_as_long_as_its_prompt(server):
    graph = server.graph(WAN, [sequence(1)])
    graph.add("WarnsOutsideARun", after=[str(len(graph.nodes) - 1), 0])
    server.run(graph)
    status = server.status()
    assert status["warnings"] == ["This belongs to no run."] and status["run"]["warning"] is None
    server.latent(server.graph(WAN))
    assert server.status()["warnings"] == []


def test_cfg_parallel_at_cfg_1_names_the_split_at_once_and_after_a_cancel(server):
    prompt = server.submit(server.graph(WAN.but(sampler=(*NO_CFG, ("steps", 5000))), [CFG]))
    eventually(lambda: IDLE in ((server.status()["run"] or {}).get("warning") or ""))
    assert server.status()["run"]["running"]
    server.interrupt(prompt)
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt)
    (warning,) = server.status()["run"]["warnings"]
    assert IDLE in warning and "Use sequence parallel or Distri Auto Parallel" in warning
    assert warnings(server, WAN, CFG) == []


def with_cfg_by_step(*scales):
    def sample(graph, inputs):
        prompts = {name: inputs[name] for name in ("model", "positive", "negative")}
        guider = graph.add("CFGGuider", cfg=1.0, **prompts)
        schedule = {"scheduler": "simple", "steps": len(scales), "denoise": 1}
        return graph.add(
            "SamplerCustomAdvanced",
            noise=graph.add("RandomNoise", noise_seed=7),
            guider=graph.add("CfgByStep", guider=guider, scales=" ".join(map(str, scales))),
            sampler=graph.add("KSamplerSelect", sampler_name="euler"),
            sigmas=graph.add("BasicScheduler", model=inputs["model"], **schedule),
            latent_image=inputs["latent_image"],
        )

    return WAN.but(custom=sample)


SD15, TWO_VIDEOS = workflow_of("sd15-small"), (2, *WAN.shape[1:])
PAG = with_node("PerturbedAttentionGuidance", scale=2.0)
IDLE_CASES = {
    "a UNet": (SD15.but(sampler=NO_CFG), [], "1 of the 2 .* Use patch parallel or"),
    "BasicGuider": (guided("BasicGuider", conditioning="positive"), [], "1 of the 2 .* sequence"),
    "a batch": (WAN.but(sampler=NO_CFG, shape=TWO_VIDEOS), [], "Use batch parallel or sequence"),
    "with Ulysses": (WAN.but(sampler=NO_CFG), [sequence(2)], "2 of the 4 .* parallel of degree 4"),
    "with too few pictures": (WAN.but(sampler=NO_CFG), [batch(2)], "1 of the 4"),
    "CFG in the first step": (with_cfg_by_step(3, 1, 1, 1), [], "1 of the 2"),
    "CFG in all steps but the last": (with_cfg_by_step(3, 3, 3, 1), [], None),
    "prompts that are not batched": (WAN.but(negative_tokens=13), [], None),
    "PAG's call of one prompt": (SD15.but(model=PAG), [], None),
}


@full
@pytest.mark.parametrize("name", IDLE_CASES)
def test_an_idle_half_is_warned_of(server, name):
    workflow, split, expected = IDLE_CASES[name]
    found = with_text(warnings(server, workflow, CFG, *split), "cards idle in each step")
    assert re.search(expected, *found) if expected else not found


def test_the_set_node_that_counts_is_named_in_each_run(server):
    for title in ("Fast", "<b>Renamed</b>"):  # A new title does not make ComfyUI run the node.
        graph = server.graph(WAN, [sequence(3), sequence(2)])
        graph.nodes["3"]["_meta"] = {"title": title}
        (warning,) = with_text(warnings(server, WAN, graph=graph), "counts")
        assert warning.startswith(f'"{title}" (#3) counts')
        assert 'overrides "Set Sequence Parallel" (#2)' in warning
        assert server.status()["run"]["degrees"]["ulysses"] == 2
    graph = server.graph(WAN, [sequence(3), sequence(2)])
    graph.nodes["3"]["inputs"]["model"] = ["1", 0]
    graph.add("WarnsOutsideARun", after=["2", 0])  # The sibling branch runs too.
    server.run(graph)
    assert not with_text(server.status()["run"]["warnings"], "counts")


NO_CFG_PARALLEL = (CFG[0], {"enabled": False})
CHAINS = {
    "tensor": ([tp(3), tp(2)], "Set TP Degree"),
    "CFG": ([CFG, NO_CFG_PARALLEL], "Set CFG Parallel"),
    "batch": ([batch(2), batch(1)], "Set Batch Parallel"),
    "patch": ([patch(3), patch(2)], "Set Patch Parallel"),
    "sampler": ([patch(3), patch_sampler(2)], "Patch-Parallel Sampler"),
    "devices": ([devices("cpu, cpu"), devices("cpu")], "Set Devices"),
    "offload": ([offload(0), offload(100)], "Set Offload"),
    "cache": ([cache("teacache"), cache("none")], "Set Feature Cache"),
    "two Autos": ([auto(True), auto()], "Distri Auto Parallel"),
    "Auto after a Set node": ([NO_CFG_PARALLEL, auto()], "Distri Auto Parallel"),
    "Auto before a Set node": ([auto(), tp(1)], "Distri Auto Parallel"),
}


@full
@pytest.mark.parametrize("name", CHAINS)
def test_each_kind_of_override_is_warned_of(server, name):
    split, title = CHAINS[name]
    workflow = workflow_of("sd3-small")
    assert server.error(workflow, *split) < TOLERANCE
    (warning,) = with_text(server.status()["run"]["warnings"], "counts")
    assert warning.startswith(f'"{title}" (#') and len(set(re.findall(r"#\d+", warning))) == 2


@full
def test_an_inferred_and_an_unverified_plan_show_in_each_run(server):
    unproved = unproved_wan(server, 456, NOT_FINITE_IN_A_PROOF).but(sampler=(*NO_CFG, ("steps", 1)))
    inferred = workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6))
    for workflow, text in ((unproved, "runs without a proof"), (inferred, "is inferred")):
        for _ in range(2):
            assert with_text(warnings(server, workflow, sequence(2)), text)
    assert warnings(server, inferred, CFG) == []


@full
def test_a_plan_that_auto_has_given_up_is_named_beside_its_warnings(server, hardware):
    hardware(1, 1)
    workflow = WAN.but(model=with_node("FailsAtSecondStep", how="in a worker", marker=""))
    for is_first in (True, False):  # The second run begins in ComfyUI.
        overridden, fallback, *earlier = warnings(server, workflow, FALLS_BACK, auto(), auto())
        assert overridden.startswith('"Distri Auto Parallel" (#3) counts')
        assert fallback.startswith("Auto has fallen back to stock ComfyUI")
        assert bool(with_text(earlier, "Auto has fallen back to one worker")) == is_first
        assert all(each.startswith("Before this run gave up ") for each in earlier)


@full
def test_streaming_for_lack_of_memory_shows_in_each_run(server, limit):
    server.sample(WAN, sequence(1))
    limit(0.8 * server.last_reports()[0]["memory"]["held"])
    for _ in range(2):
        assert with_text(warnings(server, WAN, sequence(1)), "The model does not fit")


@full
def test_a_quiet_log_hides_no_warning_from_the_status(tmp_path):
    with Server(tmp_path, ["--cpu", "--verbose", "ERROR"]) as quiet:
        workflow = WAN.but(sampler=NO_CFG, model=lora_with_a_stray_key(quiet))
        shown = warnings(quiet, workflow, CFG)
        assert with_text(shown, IDLE) and with_text(shown, "no_such_layer")
        assert IDLE not in quiet.log() and "no_such_layer" not in quiet.log()


@pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI's log does not mark its warnings")
def test_a_flood_of_warnings_is_cut_short_and_hides_none_of_ours(server):
    server.sample(WAN.but(model=with_node("WarnsInComfyUI", lines=50)), sequence(1))
    shown = server.status()["run"]["warnings"]
    assert len(with_text(shown, "A pack has found")) == 5 and with_text(shown, "yet to be written")
    assert shown[-1] == "Further warnings in the log: 45."
    assert len(set(_LOGGED.findall(server.log()))) == 51  # So `warnings` does see the log's lines.
