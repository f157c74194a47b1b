"""A split proves itself before a picture depends on it, through the real server."""

import json

import pytest
import torch

from comfy_server import PromptFailed
from environment import comfyui_has
from families import FAMILIES, Family
from support import features
from support.proofs import NOT_FINITE_IN_A_PROOF, POOLING, file_of, unproved_wan
from support.quantised import FORMATS, quantised
from support.server import Server
from support.tolerance import TOLERANCE
from support.workflows import (
    AV_SHAPES,
    CFG,
    LARGE,
    SHAPES,
    Workflow,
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


@pytest.fixture
def verdicts(server):
    """The file of verdicts, which gets its contents back after the test."""
    path = server.base / "user" / "distri" / "verdicts.json"
    earlier = path.read_text() if path.exists() else "{}"
    yield path
    if path.is_dir():
        path.rmdir()
    path.write_text(earlier)


def proofs(server):
    return server.log().count("verified by a proof of")


def verified(server):
    return server.status()["run"]["verified"]


@pytest.mark.quick
@pytest.mark.older
def test_a_verdict_is_kept_and_a_damaged_one_is_made_again(server, verdicts):
    workflow = unproved_wan(server, 320)
    assert server.error(workflow, sequence(2)) < TOLERANCE
    assert verified(server) is True and proofs(server) == 1
    assert "Ulysses 2 on WanModel is verified" in server.status()["run"]["proof"]
    assert [report["exact"] for report in server.last_reports()] == [2, 2]

    # Neither another size nor a cache is another claim.
    server.sample(workflow.but(shape=(1, 16, 2, 6, 4)), sequence(2), cache("taylorseer"))
    assert verified(server) is True and proofs(server) == 1
    assert "verified by an earlier proof" in server.log()

    keys = json.loads(verdicts.read_text())
    for count, damage in enumerate(['{"cut sh', json.dumps(dict.fromkeys(keys, "fine"))], 2):
        verdicts.write_text(damage)
        server.sample(workflow, sequence(2))
        assert verified(server) is True and proofs(server) == count
        assert server.log().count("verdicts.json is damaged") == count - 1

    verdicts.unlink()
    verdicts.mkdir()  # Nothing can be read or written there now.
    for _ in range(2):
        server.sample(workflow, sequence(2))
        assert verified(server) is True and proofs(server) == 4


def test_a_faulty_split_is_refused_and_auto_takes_the_next_best(server, hardware):
    hardware(1, 1)
    workflow = unproved_wan(server, 384, POOLING)
    unsplit = server.sample(workflow)
    assert verified(server) is None

    refusal = r"Ring 2 on WanModel has failed its proof: .* by 0\.\d+, .* Use tensor parallel, or"
    with pytest.raises(PromptFailed, match=refusal) as failure:
        server.sample(workflow, sequence(ring=2))
    assert "CFG" not in str(failure.value) and verified(server) is False

    # On this link a split of the tokens is the fastest.
    hardware(1, 1, link=1e7)
    for _ in range(2):
        torch.testing.assert_close(server.sample(workflow, auto()), unsplit, rtol=1e-4, atol=1e-4)
        run = server.status()["run"]
        assert (run["plan"], run["verified"]) == ("tensor parallel 2", True)
        assert "Ulysses 2 has failed its proof: its " in run["reason"]
    assert server.log().count("Auto chose Ulysses 2") == 1


def test_a_failed_proof_binds_neither_other_weights_nor_the_user(server):
    # The fault comes with a LoRA, and the verdict is kept for the model's structure.
    faulty = unproved_wan(server, 576, POOLING)
    with pytest.raises(PromptFailed, match=r"failed its proof.* DISTRI_IGNORE_PROOF=1"):
        server.sample(faulty, sequence(2))
    server.set_variable("DISTRI_IGNORE_PROOF", "1")
    server.sample(faulty, sequence(2))
    assert verified(server) is False and "It runs, as DISTRI_IGNORE_PROOF is set" in server.log()

    server.reset()
    assert server.error(unproved_wan(server, 576), sequence(2)) < TOLERANCE
    assert verified(server) is True and proofs(server) == 1


@full
def test_an_input_that_breaks_a_worker_gives_way_to_the_next(server):
    # After a failed assertion in a kernel, as for an index beyond a table, all calls of CUDA fail.
    change = """
import torch
layer = network.patch_embedding
def fail():
    raise RuntimeError("CUDA error: device-side assert triggered")
def forward(x):
    if x.shape[-2] < 40:
        torch.cuda.empty_cache = fail
        fail()
    return type(layer).forward(layer, x)
layer.forward = forward
"""
    server.sample(unproved_wan(server, 640, change), sequence(2))
    assert verified(server) is True


def hunyuan3d(server, pictures):
    if not comfyui_has("comfy/ldm/hunyuan3dv2_1/hunyuandit.py", "swap_cfg_halves"):
        pytest.skip("this ComfyUI's Hunyuan3D 2.1 takes no batch of one")
    sizes = {"hidden_size": 64, "depth": 5, "guidance_cond_proj_dim": None}
    family = Family("hunyuan3dv2_1.hunyuandit.HunYuanDiTPlain", sizes, 1024)

    def prompt(seed):
        return lambda graph, _: graph.add(
            "SeededConditioning", seed=seed, tokens=5, width=1024, pooled=0
        )

    file = file_of(server, "hunyuan3d", family)
    return Workflow(
        "wan-small", file, shape=(pictures, 64, 300), positive=prompt(1), negative=prompt(2)
    )


def test_hunyuan3d_mixes_the_samples_of_a_latent_batch(server, hardware):
    hardware(1, 1)
    # With one sample for each prompt, its two swaps cancel.
    assert server.error(hunyuan3d(server, 1), CFG) < TOLERANCE
    assert verified(server) is True

    workflow = hunyuan3d(server, 2)
    assert server.error(workflow, auto()) < TOLERANCE
    run = server.status()["run"]
    assert run["degrees"]["cfg"] == 1 and "CFG parallel has failed its proof" in run["reason"]
    with pytest.raises(PromptFailed, match=r"CFG parallel on HunYuanDiTPlain has failed .* by \d"):
        server.sample(workflow, CFG)


@full
def test_hunyuan3d_takes_batch_parallel_only_where_its_swap_stays_within_a_picture(server):
    workflow = hunyuan3d(server, 4)
    assert server.error(workflow, batch(2)) < TOLERANCE
    with pytest.raises(PromptFailed, match="Batch parallel 2 on HunYuanDiTPlain has failed"):
        server.sample(workflow.but(sampler=(("cfg", 1.0),)), batch(2))


def test_a_proof_in_mid_run_leaves_stale_state_and_counts_alone(server, verdicts):
    features.provide_files(server)
    small = Workflow(shape=(1, 4, 17, 3))
    workflow = features.controlled(small, ("unet", 0.5, 1), steps=5)
    split = patch(2, "displaced", warmup=0)
    verdicts.unlink(missing_ok=True)
    runs = [(server.sample(workflow, split), server.last_reports()) for _ in range(2)]
    assert proofs(server) == 2  # The second is for the calls that have the ControlNet.
    assert torch.equal(runs[0][0], runs[1][0])
    counts = [[(r["exact"], r["stale"], r["traffic"]) for r in reports] for _, reports in runs]
    assert counts[0] == counts[1] and counts[0][0][1] > 0


def test_tensor_parallel_is_proved_with_loras_and_streamed_blocks(server, verdicts):
    workflow, split = workflow_of("wan-small", lora=0.8), (tp(2), offload(0))
    verdicts.unlink(missing_ok=True)
    streamed = []
    for _ in range(2):
        assert server.error(workflow, *split) < TOLERANCE
        streamed.append(server.last_reports()[0]["streamed_bytes"])
    assert verified(server) is True and proofs(server) == 1
    assert streamed[1] <= streamed[0] < 1.2 * streamed[1]  # The first run prefetches one more.


def test_a_proof_that_cannot_run_is_no_failed_proof(server):
    workflow = unproved_wan(server, 448, NOT_FINITE_IN_A_PROOF).but(
        sampler=(("cfg", 1.0), ("steps", 1))
    )
    server.sample(workflow, sequence(2))
    assert verified(server) is False
    assert "is not verified: the whole model's output is not finite. It runs" in server.log()


@full
def test_a_split_that_raises_has_failed_and_auto_goes_on(server, hardware):
    hardware(1, 1, link=1e7)
    change = """
block = network.blocks[0]
def forward(x, **others):
    if x.shape[1] not in (135, 300):  # These are all tokens of the small and of the real input.
        raise IndexError("a table is too short")
    return type(block).forward(block, x, **others)
block.forward = forward
"""
    workflow = unproved_wan(server, 512, change)
    server.sample(workflow, auto())
    run = server.status()["run"]
    assert run["verified"] and "it raised IndexError: a table is too short" in run["reason"]


@full
@pytest.mark.parametrize("kind", FORMATS)
def test_a_quantised_file_raises_no_false_alarm(server, kind):
    for split in (sequence(ring=2), CFG, *[tp(2)] * (kind != "w4a4")):
        server.sample(quantised(server, kind), split)
        assert verified(server) is True


@pytest.fixture(scope="module", params=["--bf16-unet", "--fp16-unet", "--fp8_e4m3fn-unet"])
def coarse_server(tmp_path_factory, request):
    with Server(tmp_path_factory.mktemp("coarse"), ["--cpu", request.param]) as server:
        yield server


@full
@pytest.mark.parametrize("family", [name for name in SHAPES | AV_SHAPES if name not in LARGE])
def test_no_family_raises_a_false_alarm_in_fewer_bits(coarse_server, family, request):
    if "minimax" in family and "fp8" in request.node.name:
        pytest.skip("ComfyUI's own MiniMax H3 passes its norms' weights to a kernel without fp8")
    coarse_server.reset()
    workflow = workflow_of(family, sampler=(("steps", 1),))
    for split in (patch(2) if FAMILIES[family].is_unet else sequence(ring=2), tp(2)):
        coarse_server.sample(workflow, split)
        assert verified(coarse_server) is True, coarse_server.status()["run"]["proof"]


@full
def test_verdicts_outlast_a_restart(tmp_path):
    for count in (1, 0):
        with Server(tmp_path) as server:
            server.sample(workflow_of("wan-small"), sequence(2))
            assert verified(server) is True and proofs(server) == count
