"""Set Feature Cache through a real ComfyUI."""

import pytest
import torch

from comfy_server import PromptFailed
from support.feature_caches import FLUX, METHODS, small_steps, steps
from support.processes import eventually
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, Workflow, cache, offload, patch, sequence, tp, workflow_of

full = pytest.mark.full


def skipped(server):
    return [report["skipped_steps"] for report in server.state()["reports"]]


@pytest.mark.parametrize(
    "neutral",
    [
        cache("teacache", 0),
        pytest.param(cache("first_block", 0), marks=full),
        pytest.param(cache("taylorseer", interval=1), marks=full),
        pytest.param(cache("none"), marks=full),
    ],
    ids=lambda node: node[1]["method"],
)
def test_neutral_settings_equal_stock(server, neutral):
    assert server.error(FLUX, neutral, sequence(2)) < TOLERANCE
    assert skipped(server) == [[], []]


SPLITS = {
    "ulysses 2": [sequence(2)],
    "cfg": [CFG],
    "ring 3": [sequence(ring=3)],
    "tp 3, streamed": [tp(3), offload(0)],
    "cfg and patch 2": [CFG, patch(2)],
}


@pytest.mark.parametrize(
    ("method", "splits"),
    [
        ("teacache", ["ulysses 2", "cfg"]),
        *(pytest.param(method, list(SPLITS), marks=full) for method in METHODS),
    ],
)
@pytest.mark.quick
def test_every_split_skips_as_one_worker_does(server, method, splits):
    workflow = FLUX.but(lora=0.8)
    alone = server.sample(workflow, METHODS[method])
    (expected,) = skipped(server)
    assert expected and not {0, 8} & {*expected}
    assert f"skipped {len(expected)} of 9 steps" in server.log()[-2000:]
    assert relative_error(alone, server.stock(workflow)) > 10 * TOLERANCE
    for split in splits:
        ours = server.sample(workflow, METHODS[method], *SPLITS[split])
        assert relative_error(ours, alone) < TOLERANCE, split
        assert {tuple(own) for own in skipped(server)} == {tuple(expected)}


@full
def test_halves_of_a_batch_decide_together_and_separate_calls_apart(server):
    def restless(graph, model):
        return graph.add("RestlessNegative", model=small_steps(graph, model))

    method = METHODS["first_block"]
    for words in (77, 5):
        workflow = FLUX.but(model=restless, negative_tokens=words)
        alone = server.sample(workflow, method)
        (expected,) = skipped(server)
        assert relative_error(server.sample(workflow, method, CFG), alone) < TOLERANCE
        assert skipped(server) == [expected, []]
        assert bool(expected) == (words == 5)  # only outside the batch may the positive one skip


@full
def test_a_cache_can_come_and_go_on_a_model_that_stays_cut(server):
    expected = server.stock(FLUX)
    server.sample(FLUX, tp(2))
    opened = server.log().count("Distri: opened")
    assert relative_error(server.sample(FLUX, tp(2), METHODS["taylorseer"]), expected) > TOLERANCE
    assert relative_error(server.sample(FLUX, tp(2)), expected) < TOLERANCE
    assert server.log().count("Distri: opened") == opened


@full
def test_a_two_call_sampler_needs_room_for_its_second_state(server, limit):
    workflow, method = FLUX.but(shape=(1, 16, 24, 24)), cache("taylorseer", order=4, per_block=True)
    limit(90e6)
    server.sample(workflow.but(**steps(2)), method)
    with pytest.raises(PromptFailed, match=r"is 0.0354 GB on each device"):
        server.sample(workflow.but(**steps(3, "heun")), method)


@pytest.mark.parametrize("sampler", ["heun", pytest.param("dpm_2", marks=full)])
def test_two_call_samplers(server, sampler):
    workflow = FLUX.but(**steps(9, sampler))
    line, constant = (server.sample(workflow, cache("taylorseer", order=n)) for n in (1, 0))
    assert 4 < len(skipped(server)[0]) < 12
    assert relative_error(line, server.stock(workflow)) > TOLERANCE
    assert relative_error(line, server.stock(workflow)) < relative_error(
        constant, server.stock(workflow)
    )


@full
def test_a_second_pass_at_another_size_and_a_cancel_leave_no_trace(server):
    split = (METHODS["teacache"], CFG)

    def two_passes(graph, inputs):
        larger = {"upscale_method": "nearest-exact", "scale_by": 2.0}
        latent = graph.add("LatentUpscaleBy", samples=graph.add("KSampler", **inputs), **larger)
        return graph.add("KSampler", **inputs | {"latent_image": latent})

    first = server.sample(FLUX, *split)
    pids = server.state()["pids"]
    both = server.sample(FLUX.but(custom=two_passes), *split)
    assert skipped(server)[0]

    started = server.log().count("only 8 steps")
    prompt = server.submit(server.graph(FLUX.but(shape=(1, 16, 80, 80), **steps(8)), split))
    eventually(lambda: server.log().count("only 8 steps") > started)
    server.request("/interrupt", {})
    with pytest.raises(PromptFailed, match="interrupted"):
        server.wait(prompt, 60)
    assert torch.equal(server.sample(FLUX, *split), first)
    assert server.state()["pids"] == pids
    alone = server.sample(FLUX.but(custom=two_passes), METHODS["teacache"])
    assert relative_error(both, alone) < TOLERANCE


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "first_block" else full) for name in METHODS]
)
def test_a_skipped_step_streams_nothing(server, method):
    def streamed():
        (report,) = server.state()["reports"]
        return report["streamed_bytes"] / report["exact"], report["skipped"]

    workflow = FLUX.but(weight_dtype="fp8_e4m3fn")
    resident = server.sample(workflow, METHODS[method])
    assert torch.equal(server.sample(workflow, METHODS[method], offload(0)), resident)
    per_call, skips = streamed()
    never = METHODS[method][1] | {"threshold": 0, "interval": 1}
    server.sample(workflow.but(**steps(3)), (METHODS[method][0], never), offload(0))
    # But for the first copies of a run, which have no call before them.
    assert per_call == pytest.approx(streamed()[0], rel=0.2)
    assert skips > 2


@pytest.mark.parametrize(
    ("workflow", "node", "failing", "message"),
    [
        (
            Workflow(),
            cache("teacache"),
            "DistriFeatureCache",
            "steps of UNetModel: it has no stack",
        ),
        (FLUX, cache("teacache", -0.5), "DistriFeatureCache", "threshold is -0.5. Use -1"),
        (FLUX, cache("taylorseer", order=5), "DistriFeatureCache", "order"),
        (
            workflow_of("flux-small", shape=(1, 16, 200, 200)),
            cache("taylorseer", order=4, per_block=True),
            "KSampler",
            "is 0.614 GB on each device, and there is room for .* Turn per_block off",
        ),
    ],
    ids=["no stack", "threshold", "order", "memory"],
)
def test_bad_input(server, limit, workflow, node, failing, message):
    limit(5e8)
    with pytest.raises(PromptFailed, match=message) as failure:
        server.sample(workflow, node)
    assert failure.value.node_type == failing
