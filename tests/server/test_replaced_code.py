"""Code that packs put in the place of a model's own: by object patches, on classes, in modules."""

import pytest

from comfy_server import PromptFailed
from support.features import SD15, controlled, with_node
from support.gguf_models import gguf_pair
from support.proofs import unproved_wan
from support.server import TELLS_FILES
from support.tolerance import TOLERANCE, relative_error
from support.workflows import (
    CFG,
    FALLS_BACK,
    LAST,
    STOCK,
    auto,
    batch,
    cache,
    offload,
    patch,
    sequence,
    tp,
    workflow_of,
)

full = pytest.mark.full
older = pytest.mark.older
WAN = workflow_of("wan-small", lora=0.8)
# The second of this run's steps is the first below a sigma of 0.9.
STEPS = WAN.but(sampler=(("steps", 2), ("scheduler", "karras")))
GUIDED = WAN.but(model=with_node("AttentionGuidance", guidance=3.0, how="loaded"))
CHUNKED = WAN.but(model=with_node("ChunkedFeedForward"))
OTHERS = WAN.but(model=with_node("OtherObjectPatches"))
ULYSSES = sequence(2)
BEFORE_OURS = (STOCK, LAST)


def changes_stock(server, workflow, plain=WAN):
    return relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE


def has_split_tokens(server):
    reports = server.last_reports()
    return len(reports) > 1 and all(r["exact"] and not r["unsplit"] for r in reports)


@pytest.fixture
def replacing(server):
    """`replacing(places)` replaces code in ComfyUI's process, until the test ends."""
    yield lambda places: server.probe("ReplaceCode", places=places)
    server.probe("ReplaceCode", places="")


def test_guidance_in_place_of_cross_attention_equals_stock(server):
    assert changes_stock(server, GUIDED)
    assert server.error(GUIDED, *BEFORE_OURS, ULYSSES) < TOLERANCE
    assert has_split_tokens(server)
    assert server.error(GUIDED, ULYSSES) < TOLERANCE
    assert server.error(WAN, ULYSSES) < TOLERANCE


def test_guidance_that_looks_at_the_batch_keeps_the_prompts_together(server):
    assert server.error(GUIDED, CFG) < TOLERANCE
    assert "AttentionGuidance may mix the prompts of a batch" in server.log()
    assert server.error(CHUNKED, CFG) < TOLERANCE
    assert [report["most_samples"] for report in server.last_reports()] == [1, 1]


@full
def test_guidance_on_prompts_that_are_not_batched_uses_both_cards(server):
    assert server.error(GUIDED.but(negative_tokens=5), CFG) < TOLERANCE
    assert [report["exact"] for report in server.last_reports()] == [2, 2]


@full
@pytest.mark.parametrize("order", [(), BEFORE_OURS], ids=["after ours", "before ours"])
@pytest.mark.parametrize(
    "split",
    [[], [ULYSSES], [sequence(ring=3)], [CFG], [tp(3)], [offload(0), ULYSSES], [auto()]],
    ids=["one worker", "ulysses", "ring", "cfg", "tp", "offload", "auto"],
)
def test_object_patches_equal_stock(server, split, order):
    for workflow in (CHUNKED, OTHERS):
        assert changes_stock(server, workflow)
        assert server.error(workflow, *order, *split or [offload(100)]) < TOLERANCE
        assert server.last_reports()[0]["exact"] == 2
    assert server.error(WAN, *order, *split) < TOLERANCE


@full
def test_a_cache_skips_steps_of_a_model_with_replaced_code(server):
    steps = CHUNKED.but(sampler=(("steps", 12),))
    skipping = cache("first_block", threshold=10)
    alone = server.sample(steps, skipping)
    assert relative_error(server.sample(steps, skipping, ULYSSES), alone) < TOLERANCE
    assert all(report["skipped"] for report in server.last_reports())
    assert server.error(steps, cache("first_block", threshold=0), ULYSSES) < TOLERANCE


def after_feed_forward(workflow, kind, amount=1.0):
    return workflow.but(model=with_node("AfterFeedForward", kind=kind, amount=amount))


def test_mixing_tokens_in_one_middle_block_fails_the_proof(server):
    deep = unproved_wan(server, 328)
    # The same code with another setting passes, and that verdict must not serve.
    assert server.error(after_feed_forward(deep, "tokens", 0.0), ULYSSES) < TOLERANCE
    refusal = r"replaced .*ffn\.forward and 4 more of AfterFeedForward, has failed its proof"
    with pytest.raises(PromptFailed, match=refusal):
        server.sample(after_feed_forward(deep, "tokens"), ULYSSES)
    assert server.error(deep, ULYSSES) < TOLERANCE


@full
def test_mixing_that_begins_at_some_size_or_sigma_fails_the_proof(server):
    many = after_feed_forward(unproved_wan(server, 328), "many tokens")
    assert server.error(many.but(shape=(1, 16, 3, 10, 6)), ULYSSES) < TOLERANCE
    for workflow in (many, STEPS.but(model=with_node("PoolingAtLowSigmas"))):
        with pytest.raises(PromptFailed, match="has failed its proof"):
            server.sample(workflow, ULYSSES)


@full
def test_mixing_heads_fails_the_proof_of_tensor_parallel(server):
    with pytest.raises(PromptFailed, match="AttentionGuidance, has failed its proof"):
        server.sample(GUIDED, tp(2))


@full
def test_mixing_pictures_keeps_them_together(server):
    workflow = after_feed_forward(WAN.but(shape=(3, 16, 3, 6, 4)), "samples")
    assert server.error(workflow, batch(2)) < TOLERANCE
    assert "AfterFeedForward may mix the pictures of a batch" in server.log()


@full
def test_auto_takes_a_plan_that_the_replaced_code_bears(server, hardware):
    hardware(1, 1)
    plain = unproved_wan(server, 328)
    server.sample(plain, auto())
    assert "Ulysses" in server.status()["run"]["plan"]
    assert server.error(after_feed_forward(plain, "tokens"), auto()) < TOLERANCE
    assert "Ulysses" not in server.status()["run"]["plan"]
    assert server.last_reports()[0]["exact"]


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("counter", "keeps state"),
        pytest.param("list", "keeps state", marks=full),
        pytest.param("tensor", "keeps state", marks=full),
        pytest.param("random", "draws random numbers", marks=full),
        pytest.param("lock", "cannot be pickled", marks=full),
        pytest.param("weight", "holds a weight of the model", marks=full),
    ],
)
@pytest.mark.parametrize(
    "split", [[ULYSSES], pytest.param([], marks=full)], ids=["ulysses", "one worker"]
)
def test_replaced_code_that_cannot_be_right_is_refused_by_name(server, kind, reason, split):
    with pytest.raises(PromptFailed, match=f"ffn.forward.* of AfterFeedForward: it {reason}"):
        server.sample(after_feed_forward(WAN, kind), *split)
    assert server.error(WAN, *split) < TOLERANCE


@full
@pytest.mark.parametrize("order", [(), BEFORE_OURS], ids=["after ours", "before ours"])
def test_auto_runs_refused_code_in_comfyui(server, order):
    def both(graph, model):
        return after_feed_forward(WAN, "tensor").model(graph, GUIDED.model(graph, model))

    assert server.error(WAN.but(model=both), *order, auto(), FALLS_BACK) < TOLERANCE
    assert server.status()["run"]["plan"] == "stock ComfyUI"
    assert server.error(CHUNKED, *order, auto()) < TOLERANCE


@full
def test_a_layer_in_the_place_of_another_is_refused_by_name(server):
    with pytest.raises(PromptFailed, match=r"OtherLayer, which replaces .*blocks\.0\.ffn"):
        server.sample(WAN.but(model=with_node("OtherLayer")), ULYSSES)
    assert server.error(WAN, ULYSSES) < TOLERANCE


def stock_now(server, workflow):
    """Unlike `server.stock`, this remembers nothing."""
    return server.latent(server.graph(workflow, reports=False))


_ALL_PLACES = ["method", "block", "seam", "attention", "rope", "ops", "functional"]


@pytest.mark.parametrize(
    "places",
    [
        pytest.param(", ".join(_ALL_PLACES), marks=older, id="all"),
        *(pytest.param(place, marks=full) for place in [*_ALL_PLACES, "stock function"]),
    ],
)
def test_code_that_a_pack_replaces_at_import_takes_effect(server, replacing, places):
    plain = server.stock(WAN)
    replacing(places)
    stock = stock_now(server, WAN)
    assert relative_error(stock, plain) > 10 * TOLERANCE
    assert relative_error(server.sample(WAN, ULYSSES), stock) < TOLERANCE
    assert has_split_tokens(server)
    replacing("")
    assert server.error(WAN, ULYSSES) < TOLERANCE


@pytest.mark.parametrize(
    "split",
    [[ULYSSES], *(pytest.param(s, marks=full) for s in ([CFG], [tp(2), offload(0)], [auto()]))],
    ids=["ulysses", "cfg", "tp, offload", "auto"],
)
def test_code_that_is_replaced_only_in_later_steps_takes_effect(server, split):
    def replaced_below(sigma):
        inputs = {"places": "method, block", "below_sigma": sigma}
        return STEPS.but(model=with_node("ReplaceWhileSampling", **inputs))

    assert changes_stock(server, replaced_below(0.9), STEPS)
    assert changes_stock(server, replaced_below(0.9), replaced_below(2))
    assert server.error(replaced_below(0.9), *split) < TOLERANCE
    assert server.last_reports()[0]["exact"] == 2
    assert server.error(STEPS, *split) < TOLERANCE


@full
def test_a_prompts_call_does_not_run_within_the_code_that_is_replaced_for_another(server):
    replaced = with_node("ReplaceWhileSampling", places="method", below_sigma=2)
    assert server.error(WAN.but(negative_tokens=5, model=replaced), CFG) < TOLERANCE
    assert "replaces code around each call" in server.log()


@full
def test_replaced_code_runs_beside_a_model_patch(server):
    def both(graph, model):
        layers = {"double_layers": "1", "single_layers": "", "scale": 3.0, "rescaling_scale": 0.0}
        model = graph.add(
            "SkipLayerGuidanceDiT", model=model, **layers, start_percent=0, end_percent=1
        )
        return GUIDED.model(graph, model)

    assert changes_stock(server, WAN.but(model=both), GUIDED)
    assert server.error(WAN.but(model=both), ULYSSES) < TOLERANCE


@full
@pytest.mark.parametrize(
    ("places", "message"),
    [
        ("stateful", r"replaced WanSelfAttention\.forward of .*: it keeps state"),
        ("constructor", r"replaced WanSelfAttention\.__init__ of .*was built"),
    ],
)
def test_code_at_import_that_cannot_be_right_is_refused(server, replacing, places, message):
    replacing(places)
    with pytest.raises(PromptFailed, match=message):
        server.sample(WAN, ULYSSES)


@full
def test_a_unet_and_its_controlnet_with_replaced_code_equal_stock(server, replacing):
    workflow = controlled(SD15, ("unet", 0, 1))
    plain = server.stock(workflow)
    replacing("unet, controlnet")
    stock = stock_now(server, workflow)
    assert relative_error(stock, plain) > 10 * TOLERANCE
    assert relative_error(server.sample(workflow, patch(2)), stock) < TOLERANCE
    assert has_split_tokens(server) and "a node has changed one" in server.log()


@full
def test_replaced_code_takes_effect_in_a_gguf_model(server, replacing):
    quantised, _ = gguf_pair(server, workflow_of("wan-small"), "Q8_0")
    plain = server.sample(quantised)
    replacing("method, ops")
    alone = server.sample(quantised)
    assert relative_error(alone, plain) > 10 * TOLERANCE
    assert relative_error(server.sample(quantised, tp(2)), alone) < TOLERANCE


@older
def test_code_that_the_workers_never_run_raises_no_alarm(server, replacing):
    replacing("elsewhere")
    assert server.error(WAN, ULYSSES) < TOLERANCE
    assert "replaced" not in server.log()


@pytest.mark.skipif(not TELLS_FILES, reason="this ComfyUI's stock loaders do not tell their file")
@pytest.mark.parametrize("method", ["forward_orig", pytest.param("rope_encode", marks=full)])
def test_a_stock_network_that_is_altered_around_later_calls_is_noticed(server, method):
    workflow = STEPS.but(model=with_node("AlterInLaterSteps", method=method))
    for order in (BEFORE_OURS, ()):
        with pytest.raises(PromptFailed, match=f"AlterInLaterSteps, which .*model.{method}"):
            server.sample(workflow, *order, ULYSSES)
    assert server.error(STEPS, *BEFORE_OURS, ULYSSES) < TOLERANCE


@pytest.mark.parametrize(
    "how", ["not at all", *(pytest.param(how, marks=full) for how in ("loaded", "loaded, cast"))]
)
@pytest.mark.parametrize(
    "split", [ULYSSES, *(pytest.param(s, marks=full) for s in (tp(2), auto()))], ids=lambda s: s[0]
)
def test_a_node_after_ours_embeds_its_prompt_as_on_a_stock_model(server, how, split):
    def embedding(graph, inputs):
        return graph.add("EmbedPrompt", model=inputs["model"], how=how)

    assert server.error(WAN.but(custom=embedding), split) < TOLERANCE
    assert server.error(WAN, split) < TOLERANCE


@pytest.mark.parametrize(
    "how", ["loaded, weight's dtype", pytest.param("parameters' dtype", marks=full)]
)
def test_a_node_may_take_the_dtype_from_a_weight_of_the_file(server, how):
    """The file is in fp16, and the model computes in fp32."""
    workflow = WAN.but(model=with_node("AttentionGuidance", guidance=3.0, how=how))
    assert server.error(workflow, ULYSSES) < TOLERANCE
