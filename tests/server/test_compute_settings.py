"""A node's choice of the compute dtype, and of torch's flags, takes effect in the workers."""

import json

import pytest

from support.features import WAN, with_node
from support.quantised import quantised
from support.server import Server
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, LAST, STOCK, auto, devices, offload, sequence, tp

full = pytest.mark.full
SPLITS = [
    pytest.param([STOCK, LAST, sequence(2)], id="before ulysses"),
    pytest.param([CFG], id="after cfg", marks=full),
    pytest.param([STOCK, LAST, CFG], id="before cfg", marks=full),
    pytest.param([STOCK, sequence(2)], id="after ulysses", marks=full),
]
FP8 = WAN.but(weight_dtype="fp8_e4m3fn")
SHOWS_FLAGS = WAN.but(model=with_node("ShowsFlags"))


def followed_by(workflow, node, **inputs):
    return workflow.but(model=lambda g, m: g.add(node, model=workflow.model(g, m), **inputs))


@pytest.mark.parametrize("split", SPLITS)
def test_flags_that_are_set_only_during_a_run(server, split):
    workflow = followed_by(SHOWS_FLAGS, "AccumulatesDuringRuns")
    assert relative_error(server.stock(workflow), server.stock(SHOWS_FLAGS)) > 10 * TOLERANCE
    assert server.error(workflow, *split) < TOLERANCE
    assert server.error(SHOWS_FLAGS, *split) < TOLERANCE


@full
def test_flags_that_stay_set_reach_new_workers_and_get_a_proof_of_their_own(server):
    def verdicts():
        return json.loads((server.base / "user/distri/verdicts.json").read_text())

    assert server.error(SHOWS_FLAGS, sequence(2)) < TOLERANCE
    earlier = verdicts()
    server.probe("SetMatmulPrecision", precision="high")
    try:
        expected = server.latent(server.graph(SHOWS_FLAGS))
        assert relative_error(expected, server.stock(SHOWS_FLAGS)) > 10 * TOLERANCE
        server.request("/distri/stop", {})
        assert relative_error(server.sample(SHOWS_FLAGS, sequence(2)), expected) < TOLERANCE
        assert len(verdicts()) == len(earlier) + 1
    finally:
        server.probe("SetMatmulPrecision", precision="highest")
    assert server.error(SHOWS_FLAGS, sequence(2)) < TOLERANCE
    assert "by an earlier proof" in server.status()["run"]["proof"]


def check_in_16_bits(server, plain, workflow, split):
    """A split that sums in another order must be about as far from fp32 as stock is."""
    if rounds_otherwise := split in ([tp(2)], [tp(3)], [sequence(1, 2)]):
        ours = server.sample(workflow, *split)
    else:
        workflow = followed_by(workflow, "TorchAttention")
        assert server.error(workflow, *split) < TOLERANCE
    assert server.status()["run"]["plan"] != "stock ComfyUI"
    change = relative_error(server.stock(workflow), server.stock(plain))
    assert change > 10 * TOLERANCE
    if rounds_otherwise:
        assert change / 1.5 < relative_error(ours, server.stock(plain)) < 1.5 * change
    assert server.error(plain, *split) < TOLERANCE


def test_a_compute_dtype_on_an_fp8_model_reaches_a_worker(server):
    """A CPU may be very slow in bf16, so this is one call and has no proof."""
    plain = FP8.but(shape=(1, 16, 1, 3, 5), sampler=(("steps", 1), ("cfg", 1.0)))
    workflow = followed_by(plain, "ComputeIn", dtype="bfloat16")
    check_in_16_bits(server, plain, workflow, [STOCK, LAST, devices("cpu")])


@full
@pytest.mark.parametrize(
    "split", [*SPLITS, *(pytest.param(s, id=s[0][0]) for s in ([tp(3)], [offload(0)], [auto()]))]
)
def test_a_compute_dtype_on_an_fp8_model(server, split):
    check_in_16_bits(server, FP8, followed_by(FP8, "ComputeIn", dtype="bfloat16"), split)


@full
@pytest.mark.parametrize("split", SPLITS)
def test_stocks_node_for_the_compute_dtype(server, split):
    """Stock's layers cast nothing here unless they are forced to."""
    narrow = WAN.but(model=with_node("ModelComputeDtype", dtype="bf16"))
    check_in_16_bits(server, WAN, narrow, split)
    assert server.error(followed_by(narrow, "ModelComputeDtype", dtype="fp32"), *split) < TOLERANCE


@full
def test_a_forced_cast_takes_fp8_layers_off_their_kernels(tmp_path):
    with Server(tmp_path, ["--cpu", "--supports-fp8-compute"]) as server:
        plain = quantised(server, "mixed fp8", WAN)
        workflow = followed_by(plain, "ModelComputeDtype", dtype="fp32")
        assert relative_error(server.stock(workflow), server.stock(plain)) > 10 * TOLERANCE
        for split in ([STOCK, LAST, sequence(2)], [CFG], [tp(2)]):
            assert server.error(workflow, *split) < TOLERANCE
        with_kernels = server.sample(plain, STOCK, sequence(2))
        assert relative_error(with_kernels, server.stock(workflow)) > 10 * TOLERANCE


@full
@pytest.mark.parametrize("split", SPLITS)
def test_select_model_device_on_an_fp8_model(server, split):
    workflow = followed_by(FP8, "SelectModelDevice", device="cpu")
    server.needs_nodes_of(workflow)
    assert server.error(workflow, *split) < TOLERANCE
    assert "Select Model Device: using" in server.log()


@full
@pytest.mark.parametrize("split", [[CFG], [sequence(2)], [sequence(1, 2)], [tp(2)]], ids=str)
def test_autocast_around_the_models_calls(server, split):
    check_in_16_bits(server, WAN, followed_by(WAN, "Autocasts"), split)
