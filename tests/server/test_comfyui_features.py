"""One of our nodes in an existing workflow changes nothing else, whatever that workflow uses."""

import pytest

from comfy_server import PromptFailed
from support import features
from support.features import SD3, SD15, TRANSFORMER, UNET, with_node
from support.server import NARROW_FLUX, TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    LAST,
    STOCK,
    Workflow,
    cache,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

pytestmark = pytest.mark.keeps_models
full = pytest.mark.full
UNET_SPLITS = {
    "patch 3": [patch(3)],
    "tp 3": [tp(3)],
    "cfg": [CFG],
    "cfg, patch 2": [CFG, patch(2)],
    "tp 2, patch 2": [tp(2), patch(2)],
}
TRANSFORMER_SPLITS = {
    "ulysses 3": [sequence(3)],
    "patch 3": [patch(3)],
    "tp 3": [tp(3)],
    "cfg, ring 2": [CFG, sequence(ring=2)],
}
# Where some calls cannot be shared, and what the log then says.
UNSPLIT = {
    "small area": "too small",
    "t2i adapter, odd size": "another size",
    "deep shrink": "PatchModelAddDownscale changes the size",
    "deep shrink before the skip": "PatchModelAddDownscale changes the size",
    "longer keys": "LongerKeys changes the size",
    "flux nag": "NAGuidance needs all tokens",
}
# Where CFG parallel has no two calls to run side by side.
IN_TURN = ("nag", "clamp", "basic guider", "hook lora", "as hook", "skipped layers, wan")
SUBSET = {
    "patch 3": ["controlnets in turn", "deep shrink", "freeu", "pag", "small area"],
    "tp 3": ["image prompt", "hook lora"],
    "cfg": ["nag", "image prompt", "control-lora"],
    "ulysses 3": ["skipped layers and controlnet", "skipped layers, hunyuan", "context windows"],
}


def matrix():
    for workflows, splits in ((UNET, UNET_SPLITS), (TRANSFORMER, TRANSFORMER_SPLITS)):
        for label, split in splits.items():
            for name, workflow in sorted(workflows.items(), key=lambda item: item[1].family):
                marks = pytest.mark.older if name in SUBSET.get(label, ()) else full
                yield pytest.param(name, workflow, split, id=f"{label}: {name}", marks=marks)


@pytest.mark.parametrize(("name", "workflow", "split"), list(matrix()))
def test_feature_equals_stock(server, name, workflow, split):
    features.provide_files(server)
    server.needs_nodes_of(workflow)
    nodes = {node for node, _ in split}
    if name == "flux nag" and tp(3) in split:
        with pytest.raises(PromptFailed, match=r"NAGuidance: it would see only some heads"):
            server.sample(workflow, STOCK, *split)
        return
    plain = Workflow(
        workflow.family, shape=workflow.shape, lora=workflow.lora, sampler=workflow.sampler
    )
    assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE
    logged = len(server.log())
    assert server.error(workflow, STOCK, *split) < TOLERANCE

    log, reports = server.log()[logged:], server.last_reports()
    shares_tokens = bool(nodes & {patch(1)[0], sequence()[0]})
    unsplit = shares_tokens and name in UNSPLIT
    assert (reports[0]["unsplit"] > 0) == unsplit
    if name.startswith("controlnet"):
        assert reports[0]["controlnet_bytes"] > 0 and "ControlNets run in ComfyUI" not in log
    assert not unsplit or UNSPLIT[name] in log
    assert ("may mix the prompts" in log) == (CFG in split and name.endswith(("nag", "clamp")))
    if name not in ("flux nag", "t2i adapter, odd size", "longer keys") and nodes != {CFG[0]}:
        assert reports[0]["traffic"]["exact"]["blocking_bytes"] > 0
    if CFG in split and not name.endswith(IN_TURN):
        assert reports[-1]["exact"] + reports[-1]["unsplit"] > 0


@pytest.mark.parametrize(
    "split", [[CFG, sequence(2)], pytest.param([tp(3)], marks=full)], ids=["cfg, ulysses", "tp"]
)
@full
def test_every_stock_sampler(server, split):
    names = server.inputs_of("KSampler")["sampler_name"][0]
    assert len(names) > 30
    for name in names:
        workflow = SD3.but(sampler=(("sampler_name", name), ("steps", 4), ("cfg", 1.5)))
        assert server.error(workflow, STOCK, *split) < TOLERANCE, name


@pytest.mark.older
def test_patches_before_our_node_and_the_stock_model_stays_as_it_was(server):
    if not TELLS_FILES:
        with pytest.raises(PromptFailed, match=r"does not tell which file.*Distri Load Model"):
            server.latent(server.graph(SD15.but(model=with_node(CFG[0], **CFG[1]))))
        return
    workflow = UNET["pag"].but(lora=0.8)
    expected = server.stock(workflow)
    assert server.error(workflow, STOCK, LAST, patch(2)) < TOLERANCE
    opened = server.log().count("Distri: opened")
    assert server.error(SD15.but(lora=0.3), STOCK, LAST, patch(2)) < TOLERANCE
    assert server.log().count("Distri: opened") == opened
    # The loader's and the patches' outputs are the cached ones that our node was given.
    graph = server.graph(workflow, [STOCK, LAST, patch(2)])
    server.latent(graph)
    assert relative_error(server.latent(server.graph(workflow)), expected) == 0


@full
@pytest.mark.parametrize(
    "split",
    [
        [("DistriPatchParallelSampler", patch(2)[1])],
        [("DistriDevices", {"devices": "cpu"})],
        [offload(30)],
        [cache("teacache", threshold=0)],
    ],
    ids=lambda split: split[0][0],
)
def test_the_other_nodes_take_a_stock_model_in_fp8(server, split):
    workflow = features.FLUX.but(weight_dtype="fp8_e4m3fn", lora=0.8)
    assert server.error(workflow, STOCK, *split) < TOLERANCE


@full
@pytest.mark.parametrize(
    ("workflow", "split", "counts"),
    [
        (UNET["pag"], [patch(2, "displaced", 1)], {"exact": 4, "stale": 6}),
        (UNET["deep shrink"], [patch(2, "distrifusion", 0)], {"unsplit": 2, "stale": 2}),
        (features.hooked(SD15), [patch(2, "displaced", 1)], {"exact": 4, "stale": 6}),
        (TRANSFORMER["skipped layers, flux"], [patch(2, "displaced", 1)], {"stale": 3}),
        (TRANSFORMER["skipped layers, flux"], [cache("taylorseer")], {"skipped": 1}),
    ],
    ids=["pag", "deep shrink", "hooks", "skipped layers", "skipped layers, cached"],
)
def test_approximate_modes_keep_patched_calls_apart(server, workflow, split, counts):
    features.provide_files(server)
    workflow = workflow.but(sampler=(("steps", 5),))
    first = server.sample(workflow, STOCK, *split)
    assert counts.items() <= server.last_reports()[0].items()
    assert relative_error(server.sample(workflow, STOCK, *split), first) == 0


@full
def test_weights_are_not_read_without_their_lora(server):
    workflow = SD15.but(model=with_node("ReadWeights"))
    assert server.error(workflow, STOCK, patch(2)) < TOLERANCE
    with pytest.raises(PromptFailed, match="DiffControlNetLoader"):
        server.sample(workflow.but(lora=0.8), STOCK, patch(2))


@full
@pytest.mark.older
@pytest.mark.skipif(NARROW_FLUX, reason="the small Flux serves")
def test_flux_at_its_real_width(server):
    workflow = features.skipping(workflow_of("flux-wide"), "0").but(lora=0.8)
    for split in (sequence(2), tp(3)):
        assert server.error(workflow, split) < TOLERANCE


@full
def test_hook_lora_on_streamed_blocks(server):
    features.provide_files(server)
    assert server.error(TRANSFORMER["flux hook lora"], STOCK, offload(0), tp(2)) < TOLERANCE


@full
def test_heads_are_gathered_on_a_rank_without_one(server):
    workflow = features.SDXL.but(model=with_node("ImagePrompt"))
    assert server.error(workflow, STOCK, tp(6)) < TOLERANCE  # its middle block has five


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("list", "UnfitPatch: it keeps state from call to call"),
        pytest.param("global", "UnfitPatch: it keeps state from call to call", marks=full),
        pytest.param("tensor", "UnfitPatch: it keeps state from call to call", marks=full),
        ("random", "UnfitPatch: it draws random numbers"),
        pytest.param("layer", "UnfitPatch: it holds layers of the model itself", marks=full),
        pytest.param("lock", "UnfitPatch: it cannot be pickled", marks=full),
    ],
)
def test_patches_that_cannot_be_right_are_refused_by_name(server, kind, message):
    server.sample(SD15, STOCK, patch(2))
    pids = server.state()["pids"]
    with pytest.raises(PromptFailed, match=f"{message}.*Remove or bypass"):
        server.sample(SD15.but(model=with_node("UnfitPatch", kind=kind)), STOCK, patch(2))
    assert server.error(SD15, STOCK, patch(2)) < TOLERANCE
    assert server.state()["pids"] == pids


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("WithOwnPatcher", "another pack's OwnPatcher, from WithOwnPatcher.*Distri Load Model"),
        ("OfUnknownOrigin", "not tell which file.*Distri Load Model"),
    ],
)
def test_models_that_workers_cannot_open(server, node, message):
    def ours_after(graph, model):
        return graph.add(CFG[0], model=graph.add(node, model=model), **CFG[1])

    with pytest.raises(PromptFailed, match=message):
        server.stock(SD15.but(model=ours_after))


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("padding", "out.2.padding_mode"),
        pytest.param("class", "out's class to Faster", marks=full),
        pytest.param("seam", "_forward", marks=full),
        pytest.param("around a call", "out.forward", marks=full),
    ],
)
def test_a_model_that_a_node_alters_in_place(server, kind, change):
    file = server.file("sd15-small", name=f"altered {kind}")
    workflow = SD15.but(file=file, model=with_node("AlteredInPlace", kind=kind))
    before_ours = [[STOCK, LAST, patch(2)]] * (TELLS_FILES and kind != "around a call")
    for split in [[patch(2)], *before_ours]:
        with pytest.raises(PromptFailed, match=f"changed diffusion_model.{change} in the loaded"):
            server.sample(workflow, *split)


@full
@pytest.mark.parametrize("second", [[], [patch(2)], [tp(2)]], ids=["stock", "alike", "unlike"])
def test_guider_with_two_models(server, second):
    file = server.file("sd3-small", name="negative", seed=1).partition("/")[2]

    def negative_model(graph):
        ours = any(node["class_type"].startswith("Distri") for node in graph.nodes.values())
        model = graph.add("UNETLoader", unet_name=file, weight_dtype="default")
        for node, inputs in second * ours:
            model = graph.add(node, model=model, **inputs)
        return model

    links = {"positive": "positive", "negative": "negative", "model_negative": negative_model}
    workflow = features.guided("DualModelGuider", cfg=2.0, **links)
    server.needs_nodes_of(workflow)
    if second == [tp(2)]:
        with pytest.raises(PromptFailed, match=r"Two models take turns.*same Set nodes"):
            server.sample(workflow, STOCK, patch(2))
        return
    assert server.error(workflow, STOCK, patch(2)) < TOLERANCE
    assert server.sample(workflow, STOCK, patch(2)).isfinite().all()
    assert server.last_reports()[0]["exact"] == 2  # its engine has lasted through the run
