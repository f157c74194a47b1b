"""Proofs and inferred policies on a GPU, whose kernels round otherwise than a CPU's."""

import pytest

from comfy_server import PromptFailed
from support import features
from support.gpu import WORKFLOW, on_gpus, replays
from support.proofs import POOLING, unproved_wan
from support.quantised import quantised
from support.tolerance import TOLERANCE, relative_error
from support.workflows import CFG, STOCK, patch, sequence, tp, workflow_of

pytestmark = pytest.mark.gpu


def test_a_proof_raises_no_false_alarm_and_leaves_the_graphs_working(sixteen_bits):
    server, steps = sixteen_bits, (("steps", 4),)
    server.reset()
    wan, flux = workflow_of("wan-small", lora=0.8), workflow_of("flux-small")
    cases = [
        *((wan, split) for split in (sequence(2), sequence(ring=2), CFG)),
        *((WORKFLOW, split) for split in (patch(2), tp(2))),
        (wan, tp(2)),
        (flux.but(weight_dtype="fp8_e4m3fn_fast"), tp(2)),
        *((quantised(server, kind), tp(2)) for kind in ("mixed fp8", "convrot")),
    ]
    for workflow, split in cases:
        server.sample(workflow.but(sampler=steps), on_gpus(2), split)
        run = server.status()["run"]
        print(workflow.file or workflow.family, run["proof"])
        assert run["verified"], run["proof"]
        assert min(replays(server)) > 1


def test_a_proof_catches_a_planted_fault(sixteen_bits):
    sixteen_bits.reset()
    with pytest.raises(PromptFailed, match="Ulysses 2 on WanModel has failed its proof"):
        sixteen_bits.sample(unproved_wan(sixteen_bits, 384, POOLING), on_gpus(2), sequence(2))


def test_a_proof_in_mid_run_leaves_the_graphs_and_stale_state_alone(fast):
    workflow = features.controlled(WORKFLOW, ("unet", 0.3, 0.6), steps=12)
    split = (on_gpus(2), patch(2, "displaced", warmup=0))
    (fast.base / "user" / "distri" / "verdicts.json").unlink(missing_ok=True)
    with_proofs, without = (fast.sample(workflow, *split) for _ in range(2))
    assert fast.log().count("verified by a proof of") == 2
    assert relative_error(with_proofs, without) < TOLERANCE


@pytest.mark.parametrize("split", [sequence(2), tp(2)], ids=["ulysses", "tp"])
def test_an_inferred_policy_is_proved_and_replayed(fast, split):
    sampler = (("cfg", 1.0), ("steps", 4))
    workflow = workflow_of("wan-humo-small", shape=(1, 16, 3, 10, 6), sampler=sampler)
    assert fast.error(workflow, STOCK, split, on_gpus(2)) < TOLERANCE
    assert "The inferred one splits the tokens in blocks" in fast.log()
    assert fast.status()["run"]["verified"] is True
    assert min(replays(fast)) > 0
