"""Compression `residual` on real ranks: both ends keep the same base, for each branch and run.

Most tests repeat one input. Each step then takes at least 0.7 off a base's error, so the result
must become the whole model's. Two ends that have missed or repeated a change would never agree.
"""

import copy
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from parallel_core import Plan, library, nested, parallelize
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import ModelPlan, sharding_for
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.model_patches import PatchRejected
from parallel_core.planning.memory import RankMemory, footprint_of
from parallel_core.policies.inferred import attach
from support import unets
from support.inferred import inferred, model_and_call
from support.recorded_graphs import RecordedGraphs
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
STEPS = 16  # After so many the error is far below the tolerance.
SYNC = {"patch": 3, "patch_mode": "sync"}


class Rank:
    """One rank's engine, beside the whole model. `shift` tells inputs and branches apart."""

    def __init__(self, name, fields, capture=None):
        plan = Plan(**{"compression": "residual", "warmup_steps": 1} | fields)
        (network, forward, self._inputs), (_, self._whole, _) = _model(name), _model(name)
        self.mesh = build_mesh(plan, GraphBreaks() if capture else None)
        sharding_for(network, plan, self.mesh.tp.rank).cut_weights()
        self.model = SimpleNamespace(network=network, forward=forward)
        self.engine = Engine(self.model, plan, self.mesh, torch.device("cpu"), capture)

    def inputs(self, shift):
        inputs = nested.map_leaves(lambda leaf: leaf, self._inputs)
        latent = next(iter(inputs))
        return inputs | {latent: inputs[latent] + shift}

    def call(self, step, shift=0, run=0, branch=0, **options):
        before = self.mesh.traffic.snapshot()
        output = self.engine.call(self.inputs(shift), StepInfo(run, step, -step, branch), **options)
        self.nbytes = self.mesh.traffic.since(before).blocking_bytes
        return nested.tensors(output)[0].clone()

    def error(self, output, shift=0):
        return relative_error(output, nested.tensors(self._whole(self.inputs(shift)))[0])

    def settle(self, first_step, shift=0):
        for step in range(first_step, first_step + STEPS):
            output = self.call(step, shift)
        return self.error(output, shift)


def _model(name):
    if name == "unet":
        unet, prompt = unets.build("comfy"), unets.prompt(1, 13, 3)
        inputs = {"x": prompt.x, "timesteps": torch.tensor([900.0]), "context": prompt.context}
        return unet, lambda named: unet._forward(**named), inputs | {"transformer_options": {}}
    network, forward, inputs = model_and_call(name)
    if name == "pools":  # Only its attention can be split.
        attach(network, inferred(name).to_json())
    return network, forward, inputs


def on_ranks(ranks, check, name, fields):
    return ranks(Plan(**fields).world_size, check, name, fields)


@torch.inference_mode()
def check_branches(name, fields):
    rank, first, errors, sizes = Rank(name, fields), {}, [], []
    for step, branch in itertools.product(range(STEPS), (0, 1)):
        output = rank.call(step, shift=branch, branch=branch)
        first.setdefault(branch, output)
        if step in (0, STEPS - 1):
            errors.append(rank.error(output, shift=branch))
            sizes.append(rank.nbytes)
    assert 10 * TOLERANCE < min(errors[:2]) < 0.2 and max(errors[2:]) < TOLERANCE
    assert sizes[-1] < sizes[0]
    # The next run takes the same buffers, and nothing of their values.
    assert torch.equal(rank.call(0, shift=1, run=1), first[1])
    return output


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("comfy wan", {"ring": 3}),
        ("comfy flux", {"ulysses": 3}),
        ("comfy wan", {"patch": 3, "warmup_steps": 0}),
        ("pools", {"ulysses": 3}),
        *(
            pytest.param(*case, marks=full)
            for case in [
                ("comfy flux, everything", {"ulysses": 2, "ring": 2}),
                ("comfy flux, everything", {"ring": 4}),
                ("comfy flux", {"ring": 2, "tp": 2}),
                ("comfy flux", {"ulysses": 3, "shares": (3, 1, 2)}),
                ("comfy sd3.5, one word", {"ring": 3}),
                ("comfy wan", SYNC),
                ("comfy wan", {"patch": 3, "warmup_steps": 3}),
                ("comfy wan", {"ring": 3, "micro_batches": 2}),
                ("comfy wan", {"ulysses": 2, "micro_batches": 2}),
                ("pools", {"ulysses": 4}),
                ("unet", SYNC),
                ("unet", {"patch": 3}),
                ("unet", {"patch": 2, "patch_mode": "distrifusion", "warmup_steps": STEPS - 3}),
            ]
        ),
    ],
    ids=str,
)
@pytest.mark.quick_cases("{'ring': 3}")
def test_each_branch_settles_on_the_whole_models_result(ranks, name, fields):
    outputs = on_ranks(ranks, check_branches, name, fields)
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@torch.inference_mode()
def check_interruptions(name, fields):
    """Each interruption comes while the input moves, so a change that is lost would matter."""
    rank = Rank(name, fields)
    for step in range(4):
        rank.call(step, shift=step)
    assert rank.error(rank.call(4, unsplit=True)) < TOLERANCE
    assert rank.settle(5) < TOLERANCE

    forward = rank.model.forward

    def rejected(inputs):
        forward(inputs)
        raise PatchRejected(PatchRejected.CHANGES_SIZE)

    rank.call(5 + STEPS, shift=2)
    with mock.patch.object(rank.model, "forward", rejected), pytest.raises(PatchRejected):
        rank.call(6 + STEPS, shift=3)
    assert rank.settle(7 + STEPS, shift=1) < TOLERANCE


@pytest.mark.parametrize("fields", [{"patch": 2}, pytest.param({"ring": 3}, marks=full)], ids=str)
def test_an_unsplit_or_a_rejected_call_leaves_both_ends_alike(ranks, fields):
    on_ranks(ranks, check_interruptions, "comfy wan", fields)


@torch.inference_mode()
def check_skipped_steps(name, fields):
    """The first steps are far from the rest. A stale mode is fresh after each skipped one."""
    rank = Rank(name, fields | {"cache": "taylorseer", "cache_interval": 2, "cache_order": 0})
    for step in range(2 * STEPS):
        output = rank.call(step, shift=max(3 - step, 0))
    assert rank.engine.report()["skipped"] > STEPS // 2
    assert rank.error(output) < TOLERANCE


@pytest.mark.parametrize("fields", [{"ring": 2}, pytest.param({"patch": 2}, marks=full)], ids=str)
def test_the_bases_outlast_skipped_steps(ranks, fields):
    on_ranks(ranks, check_skipped_steps, "comfy wan", fields)


@torch.inference_mode()
def check_residuals_that_begin(name, fields):
    rank = Rank(name, fields)
    with mock.patch.dict(rank._inputs, control=None):
        rank.call(0)
    assert rank.settle(1) < TOLERANCE


@full
def test_micro_batches_may_change_their_order_as_a_controlnet_begins(ranks):
    fields = {"ulysses": 2, "micro_batches": 2}
    on_ranks(ranks, check_residuals_that_begin, "comfy flux, everything", fields)


@torch.inference_mode()
def check_replay(name, fields):
    fast, eager = Rank(name, fields, RecordedGraphs()), Rank(name, fields)
    for run, step, branch in itertools.product(range(2), range(3), (0, 1)):
        arguments = (step, 0.1 * step + branch + run, run, branch)
        assert torch.equal(fast.call(*arguments), eager.call(*arguments))
    report = fast.engine.report()
    # A stale mode's first step has come before its buffers in the first run, and only warms up now.
    assert report["replayed"] == (4 if "patch" in fields else 6)
    assert report["traffic"] == eager.engine.report()["traffic"]


@pytest.mark.parametrize(
    "fields",
    [
        {"ring": 3},
        *(
            pytest.param(fields, marks=full)
            for fields in ({"patch": 3}, {"ulysses": 3}, {"ring": 3, "compression": "4bit"})
        ),
    ],
    ids=str,
)
def test_replay_equals_eager(ranks, fields):
    on_ranks(ranks, check_replay, "comfy wan", fields)


@torch.no_grad()
def check_library():
    whole, call = TINY["diffusers flux"]()
    split = parallelize(copy.deepcopy(whole), Plan(ring=2, compression="residual"))

    def sample(**changes):
        """Timesteps must fall within a run, and these fall too little to change the result."""
        times = [1 - step * 2e-7 for step in range(STEPS)]
        outputs = [call(split, time, **changes) for time in times]
        assert relative_error(outputs[-1], call(whole, times[-1], **changes)) < TOLERANCE
        return torch.stack(outputs)

    first = sample()
    smaller = {"hidden_states": torch.ones(2, 5, 64), "img_ids": torch.arange(15.0).view(5, 3)}
    sample(**smaller)
    assert torch.equal(sample(), first)


@torch.no_grad()
def check_refusal(name, fields):
    model, call = TINY[name]()
    with mock.patch.object(library.state_check, "free_bytes", lambda _: 1000):
        with pytest.raises(ValueError, match=r"residual keeps a base .* Use compression 4bit"):
            call(parallelize(model, Plan(**fields, compression="residual")))
        assert model.forward._mesh.traffic.blocking_collectives == 0
        call(parallelize(model, Plan(**fields, compression="4bit")))


@torch.no_grad()
def check_second_prompt():
    model, call = TINY["diffusers flux"]()
    call(parallelize(model, Plan(ring=2, compression="residual")))
    with mock.patch.object(library.state_check, "free_bytes", lambda _: 1000):
        call(model)  # This prompt has its bases.
        with pytest.raises(ValueError, match="Use compression 4bit"):
            call(model, encoder_hidden_states=torch.ones(2, 7, 12))


def test_the_bases_of_a_pipelines_second_prompt_must_fit_too(ranks):
    ranks(2, check_second_prompt)


def test_a_script_changes_its_size_between_runs(ranks):
    ranks(2, check_library)


@pytest.mark.parametrize(
    ("name", "fields"),
    [("diffusers flux", {"ring": 3}), ("diffusers conditional unet", SYNC)],
    ids=str,
)
def test_bases_that_do_not_fit_are_refused_before_the_first_step(ranks, name, fields):
    on_ranks(ranks, check_refusal, name, fields)


@torch.inference_mode()
def check_memory(name, fields):
    rank, uncut = Rank(name, fields), _model(name)[0]
    model_plan, inputs = ModelPlan(uncut, rank.engine.plan), rank.inputs(0)
    mode = rank.engine._split.decide(StepInfo(0, 0, 0.0, 0), inputs, probe=None)
    rank.engine._split.run(rank.model.forward, inputs, mode)
    footprint = footprint_of(model_plan, nested.tensors(inputs)[0].shape, itemsize=4)
    counted = RankMemory(footprint, model_plan.plan, rank.mesh.world.rank).state().bases
    return counted / sum(base.nbytes for base in mode.base_mode.bases.buffers.by_part.values())


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *(("comfy wan", fields) for fields in ({"ring": 3}, {"ulysses": 3}, SYNC)),
        ("pools", {"ulysses": 3}),
        pytest.param("unet", SYNC, marks=full),
        pytest.param("comfy wan i2v, two heads", {"ulysses": 2, "ring": 2}, marks=full),
        pytest.param("comfy wan i2v, two heads", {"ring": 2, "tp": 2}, marks=full),
        pytest.param("comfy wan", {"ring": 3, "micro_batches": 2}, marks=full),
    ],
    ids=str,
)
def test_the_memory_model_counts_the_bases(ranks, name, fields):
    """At these sizes, whole heads and whole scale groups are a coarse unit."""
    ratios = on_ranks(ranks, check_memory, name, fields)
    assert ratios == pytest.approx([1] * len(ratios), abs=0.15)
