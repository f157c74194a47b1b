"""A transformer's ControlNets within the engine's call, against ComfyUI's own networks."""

import copy
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from parallel_core import Plan, nested
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import sharding_for
from parallel_core.layers.branch_state import StepInfo
from parallel_core.layers.tensor import sharding
from parallel_core.nested import CONTROLNETS
from parallel_core.plan import split, token_ratios
from parallel_core.planning.controlnets import ControlNetSize, stack_size, with_controlnets
from parallel_core.planning.memory import RankMemory, footprint_of
from parallel_core.proof.passes import run_rounding, run_split, run_whole
from parallel_core.proof.verdict import judge
from support import controlnets
from support.proofs import inputs_of
from support.recorded_graphs import RecordedGraphs
from support.tiny_models import TINY
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
CPU, STRENGTHS = torch.device("cpu"), (0.7, 1.3)
PLANS = {
    "ulysses": Plan(ulysses=3),
    "ring": Plan(ring=3, shares=(3, 1, 2)),
    "patch": Plan(patch=3, patch_mode="sync"),
    "tp": Plan(tp=3),
    "tp and ring": Plan(tp=2, ring=2),
    "one worker": Plan(),
    "ring, micro-batches": Plan(ring=2, micro_batches=2),
    "ulysses, micro-batches": Plan(ulysses=3, micro_batches=2),
    "tp, micro-batches": Plan(tp=2, micro_batches=3),
}


class Guided:
    """A tiny denoiser with a chain of ControlNets: as ComfyUI runs them, and as a worker does."""

    def __init__(self, kinds, references=False, dtype=torch.float32):
        family = {"q": "comfy qwen", "s": "comfy sd3.5"}.get(kinds[0][0], "comfy flux")
        self.kinds, (self.whole, call) = kinds, TINY[family]()
        self.inputs = inputs_of(self.whole, call) | {"control": None}
        self.inputs.pop("ref_latents", None)
        # That makes 20 tokens. Only a hint of pixels needs even sides.
        is_pixels = any(controlnets.KINDS[kind].hint_channels == 3 for kind in kinds)
        sides = (*[1] * (self.inputs["x"].ndim - 4), *((10, 8) if is_pixels else (9, 7)))
        generator = torch.Generator().manual_seed(0)
        self.inputs["x"] = torch.randn(2, 16, *sides, generator=generator)
        if references:  # Their 26 tokens leave the last rank none of the latent's.
            shapes = [(2, 16, *sides[:-2], *own) for own in ((9, 7), (4, 6))]
            self.inputs["ref_latents"] = [torch.randn(s, generator=generator) for s in shapes]
        self._dtype, self._build = (
            dtype,
            partial(controlnets.build, denoiser=self.whole, dtype=dtype),
        )
        self.networks = {kind: self._build(kind) for kind in kinds}

    def at(self, step, run=0):
        """Return the denoiser's inputs, and each ControlNet's arguments."""
        inputs = self.inputs | {"x": self.inputs["x"] + 0.02 * step, "transformer_options": {}}
        chain = enumerate(self.kinds)
        arguments = [controlnets.arguments_for(k, inputs, 2 * run + i) for i, k in chain]
        return inputs, nested.map_tensors(lambda tensor: tensor.to(self._dtype), arguments)

    def residuals(self, chain):
        """Return what ComfyUI makes of the first ControlNets of the chain."""
        import comfy.controlnet

        control = None
        for kind, arguments, strength in zip(self.kinds, chain, STRENGTHS, strict=False):
            network, merger = self.networks[kind], comfy.controlnet.ControlBase()
            if kind.startswith("sd35"):
                model = SimpleNamespace(diffusion_model=self.whole, model_sampling=None)
                owner = comfy.controlnet.ControlNetSD35()
                owner.control_model = network
                owner.pre_run(model, float)
            if kind == "qwen fun":
                arguments = arguments | {"base_model": self.whole}
            merger.strength = strength
            control = merger.control_merge(network(**arguments), control, None)
        return control

    def expected(self, step=0, run=0):
        inputs, chain = self.at(step, run)
        return self.whole(**inputs | {"control": self.residuals(chain)})

    @contextmanager
    def on_this_rank(self, plan, capture=None):
        """Yield the engine, a worker's `ControlNets`, and a function that makes a call."""
        from parallel_core.comfyui.controlnet import ControlNets
        from parallel_core.comfyui.controlnet_config import config_of, weights_of

        mesh, model = build_mesh(plan), copy.deepcopy(self.whole)
        sharding_for(model, plan, mesh.tp.rank).cut_weights()
        placed = ControlNets(model, CPU, lambda net: sharding_for(net, plan, mesh.tp.rank).specs)
        placed.keep({kind: config_of(network, None) for kind, network in self.networks.items()})
        for kind in self.networks:  # They are built again, since `pre_run` writes into weights.
            placed.fill(kind, weights_of(self._build(kind)))
        denoiser = SimpleNamespace(network=model, forward=partial(placed.forward, model))
        engine = Engine(denoiser, plan, mesh, CPU, capture, placed.networks)

        def call(step=0, run=0, in_host=0, unsplit=False, change=lambda inputs: inputs):
            inputs, chain = self.at(step, run)
            entries = [
                arguments | {"number": kind, "strength": strength}
                for kind, arguments, strength in zip(self.kinds, chain, STRENGTHS, strict=False)
            ]
            inputs |= {"control": self.residuals(chain[:in_host]), CONTROLNETS: entries[in_host:]}
            step_info = StepInfo(run, step, -step, None, steps=8)
            inputs = placed.with_features(change(inputs))
            return engine.call(inputs, step_info, unsplit=unsplit).clone()

        yield engine, placed, call
        engine.close()


def watch_outputs(placed):
    """Return a list that gets the number of tokens each time that a residual is computed."""
    seen = []
    for network in placed.networks.values():
        for path, layer in network.named_modules():
            if path.endswith(("controlnet_blocks.0", "0.after_proj")):
                layer.register_forward_hook(lambda _, __, output: seen.append(output.shape[1]))
    return seen


@torch.inference_mode()
def check_exact(kinds, plan, references, dtype=torch.float32):
    guided = Guided(kinds, references, dtype)
    with guided.on_this_rank(plan) as (engine, placed, call):
        seen = watch_outputs(placed)
        assert relative_error(call(), guided.expected()) < TOLERANCE
        own = split(20, token_ratios(plan))[engine._mesh.tokens.rank]
        assert seen == [len(own)] * len(kinds)
        assert relative_error(call(unsplit=True), guided.expected()) < TOLERANCE
        whole_bytes = sum(w.nbytes for n in guided.networks.values() for w in n.parameters())
        assert plan.tp == 1 or placed.nbytes < whole_bytes
    assert relative_error(guided.whole(**guided.inputs), guided.expected()) > 0.01


@pytest.mark.parametrize(
    ("kind", "plan"),
    [
        pytest.param(kind, plan, marks=() if plan == "ring" or kind == "union" else full)
        for kind in controlnets.KINDS
        for plan in PLANS
    ],
)
def test_every_controlnet_equals_comfyuis_on_a_share_of_the_tokens(ranks, kind, plan):
    ranks(PLANS[plan].world_size, check_exact, [kind], PLANS[plan], False)


@pytest.mark.parametrize("plan", ["ulysses", pytest.param("ring", marks=full)])
@pytest.mark.parametrize("kinds", [["union", "union"], ["xlabs", "mistoline"], ["qwen"]], ids=str)
def test_residuals_move_to_the_longer_ranges_that_references_make(ranks, kinds, plan):
    ranks(3, check_exact, kinds, PLANS[plan], True)


@full
@pytest.mark.parametrize("plan", ["ulysses", "patch", "tp"])
def test_a_controlnet_may_compute_in_another_dtype_than_its_denoiser(ranks, plan):
    ranks(3, check_exact, ["sd35"], PLANS[plan], False, torch.float64)


@torch.inference_mode()
def check_compiled():
    guided = Guided(["xlabs"])
    with guided.on_this_rank(Plan(ulysses=2, compile=True)) as (engine, _, call):
        assert relative_error(call(), guided.expected()) < TOLERANCE
        assert engine.report()["compiled"] > 0


@full
def test_a_controlnets_blocks_compile(ranks):
    ranks(2, check_compiled)


@torch.inference_mode()
def check_traffic():
    """Beside its attention, a ControlNet gathers only what the last block adds: here one tensor."""
    guided = Guided(["flux inpainting"])
    with guided.on_this_rank(Plan(ring=2)) as (engine, _, call):
        group = engine._mesh.tokens
        with mock.patch.object(group, "gather", wraps=group.gather) as gather:
            call()
        assert gather.call_count == 1 + 1  # The other is the denoiser's own.


def test_residuals_stay_on_the_rank_that_computed_them(ranks):
    ranks(2, check_traffic)


def with_more_tokens(inputs):
    def add_tokens(arguments):
        longer = {name: arguments[name].repeat(1, 2, 1) for name in ("img", "img_ids")}
        return arguments | longer

    return inputs | {"transformer_options": {"patches": {"post_input": [add_tokens]}}}


@torch.inference_mode()
def check_other_inputs(plan):
    guided = Guided(["xlabs", "union"], references=True)
    with guided.on_this_rank(plan) as (engine, _, call):
        assert relative_error(call(in_host=1), guided.expected()) < TOLERANCE

        def cut_by_the_host(inputs):
            from parallel_core.runtime.input_cache import _own_tokens

            sent = SimpleNamespace(job=SimpleNamespace(plan=plan), last_block=1)
            own = _own_tokens(inputs["control"], sent, 46, engine._mesh.tokens.rank)
            return inputs | {"control": own}

        assert relative_error(call(in_host=1, change=cut_by_the_host), call()) < TOLERANCE
        inputs, chain = guided.at(0)
        expected = guided.whole(**with_more_tokens(inputs) | {"control": guided.residuals(chain)})
        assert relative_error(call(change=with_more_tokens), expected) < TOLERANCE


def test_residuals_join_the_hosts_and_suit_a_model_patch_that_adds_tokens(ranks):
    ranks(3, check_other_inputs, PLANS["ring"])


@torch.inference_mode()
def check_stale(kinds):
    guided = Guided(kinds)
    with guided.on_this_rank(Plan(patch=3, warmup_steps=0)) as (engine, _, call):
        call(0)
        # With the same latent again the stale keys are the true ones, unless histories are mixed.
        again = call(1, change=lambda inputs: nested.map_tensors(unmoved(guided), inputs))
        assert relative_error(again, guided.expected(0)) < TOLERANCE
        assert TOLERANCE < relative_error(call(2), guided.expected(2)) < 0.1
        report = engine.report()
    with guided.on_this_rank(Plan(patch=3, warmup_steps=0)) as (alone, _, call):
        for step in range(2):
            call(step, in_host=len(kinds))
        without = alone.report()["traffic"]["stale"]
    assert (report["exact"], report["stale"]) == (1, 2)
    assert report["traffic"]["stale"]["background_bytes"] > 1.5 * without["background_bytes"]


def unmoved(guided):
    moved = guided.at(1)[0]["x"]
    return lambda tensor: guided.inputs["x"] if torch.equal(tensor, moved) else tensor


def test_each_controlnet_of_a_chain_has_its_own_stale_history(ranks):
    ranks(3, check_stale, ["union", "union"])


@torch.inference_mode()
def check_codec(plan):
    guided = Guided(["union", "union"], references=True)
    with guided.on_this_rank(plan) as (engine, _, call):
        errors = [relative_error(call(step), guided.expected(step)) for step in range(4)]
        sent = engine.last_call()["traffic"]
    with guided.on_this_rank(replace(plan, compression="none")) as (engine, _, call):
        for step in range(4):
            call(step)
        exact = engine.last_call()["traffic"]
    # The denoiser's attention is less than half of the traffic.
    kinds = ("blocking_bytes", "background_bytes")
    assert sum(sent[kind] for kind in kinds) < 0.5 * sum(exact[kind] for kind in kinds)
    assert min(errors) > TOLERANCE and max(errors) < 0.1
    # Only with a base of its own for each network does the error fall from step to step.
    assert plan.compression != "residual" or errors[-1] < errors[0] / 2, errors


@pytest.mark.parametrize(
    "fields",
    [
        {"ring": 2, "compression": "residual"},
        *(
            pytest.param(fields, marks=full)
            for fields in [
                {"ulysses": 3, "compression": "4bit"},
                {"ring": 2, "compression": "residual", "micro_batches": 2},
                {"patch": 2, "patch_mode": "sync", "compression": "residual"},
            ]
        ),
    ],
    ids=str,
)
def test_a_controlnets_keys_travel_in_the_plans_codec(ranks, fields):
    plan = Plan(**fields)
    ranks(plan.world_size, check_codec, plan)


@torch.inference_mode()
def check_cache(kind, plan):
    """The baseline is the same cache, with residuals from the host that it must not miss."""
    guided = Guided([kind], references=kind != "sd35")
    with guided.on_this_rank(plan) as (engine, placed, call):
        seen = watch_outputs(placed)
        ours = [call(step) for step in range(8)]
        report = engine.report()
    with guided.on_this_rank(plan) as (_, _, call):
        from_host = [call(step, in_host=1) for step in range(8)]
    assert report["skipped"] >= 2 and len(seen) == 8 - report["skipped"]
    for step, (output, other) in enumerate(zip(ours, from_host, strict=True)):
        if step not in report["skipped_steps"]:
            assert relative_error(output, guided.expected(step)) < TOLERANCE
        else:  # A residual is predicted too, so it may err about as much as the blocks do.
            errors = [relative_error(each, guided.expected(step)) for each in (output, other)]
            assert errors[0] < 2 * errors[1] < 0.2


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("union", {"cache": "first_block", "cache_threshold": 0.5, "ring": 3}),
        ("qwen", {"cache": "taylorseer", "cache_per_block": True, "ulysses": 2}),
        pytest.param("union", {"cache": "teacache", "cache_threshold": 10.0}, marks=full),
        pytest.param("sd35", {"cache": "taylorseer", "tp": 2}, marks=full),
        pytest.param("union", {"cache": "taylorseer", "cache_per_block": True}, marks=full),
    ],
    ids=str,
)
def test_a_skipped_step_skips_the_controlnet_and_keeps_its_effect(ranks, kind, fields):
    plan = Plan(**fields)
    ranks(plan.world_size, check_cache, kind, plan)


@torch.inference_mode()
def check_replay(kinds, plan):
    guided, outputs = Guided(kinds, references=kinds[0][0] != "s"), []
    for capture in (RecordedGraphs(), None):
        with guided.on_this_rank(plan, capture) as (engine, _, call):
            outputs.append([call(step, run) for run in range(2) for step in range(8)])
            assert engine.report()["replayed"] >= (6 if capture else 0)
    assert torch.equal(*map(torch.stack, outputs))


@pytest.mark.parametrize(
    ("kinds", "fields"),
    [
        (["xlabs", "union"], {"ring": 2}),
        *(
            pytest.param(*case, marks=full)
            for case in [
                (["union", "union"], {"patch": 3, "warmup_steps": 0}),
                (["union"], {"ulysses": 2, "cache": "taylorseer"}),
                (["union", "union"], {"ring": 2, "micro_batches": 2, "compression": "residual"}),
                *(([kind], {"tp": 2}) for kind in controlnets.KINDS),
            ]
        ),
    ],
    ids=str,
)
def test_controlnets_replay_in_the_denoisers_graph_and_follow_a_new_hint(ranks, kinds, fields):
    plan = Plan(**fields)
    ranks(plan.world_size, check_replay, kinds, plan, backend="gloo")


@contextmanager
def pooling(network):
    """The layer that makes a residual takes the mean of its tokens off each."""
    layer = network.controlnet_single_blocks[2]
    with mock.patch.object(
        layer, "forward", lambda x: type(layer).forward(layer, x - x.mean(1, True))
    ):
        yield


@contextmanager
def missed_sum(network):
    """The policy cuts the last block's weights, and the split then forgets that block's sum."""
    summed, last = sharding._summed, network.single_blocks[2].linear2

    def summed_unless_last(is_spare, group, forward, x):
        return forward(x) if forward.__self__ is last else summed(is_spare, group, forward, x)

    with mock.patch.object(sharding, "_summed", summed_unless_last):
        yield


@torch.inference_mode()
def check_proof(plan, fault):
    guided, verdicts = Guided(["union"]), []
    with guided.on_this_rank(plan) as (engine, placed, _), engine.suspended():
        inputs, (arguments,) = guided.at(0)
        inputs |= {CONTROLNETS: [arguments | {"number": "union", "strength": 0.01}]}
        whole, cut = (
            SimpleNamespace(
                network=model, forward=partial(placed.forward, model), for_proof=placed.for_proof
            )
            for model in (guided.whole, engine.model_plan.model)
        )
        for planted in (nullcontext(), fault(placed.networks["union"])):
            with planted:
                dist.broadcast_object_list(found := [run_whole(whole, inputs, (), placed.networks)])
                (reference,) = found
                kept = (reference["activations"], reference["shortcuts"], placed.networks)
                ranks = [None] * plan.world_size
                dist.all_gather_object(
                    ranks, run_split(cut, plan, engine._mesh, inputs, False, *kept)
                )
                rounding = partial(run_rounding, whole, inputs, *kept)
                verdicts.append(judge(reference, ranks, TOLERANCE, rounding).outcome)
    assert list(reference["shortcuts"]) == ["1.single_blocks.1"]
    return verdicts


@pytest.mark.parametrize(("plan", "fault"), [(Plan(ring=2), pooling), (Plan(tp=2), missed_sum)])
def test_the_proof_finds_a_fault_in_a_weak_controlnet(ranks, plan, fault):
    assert ranks(2, check_proof, plan, fault)[0] == ["verified", "failed"]


def test_a_network_that_would_be_rebuilt_otherwise_has_no_config():
    network = Guided(["xlabs"]).networks["xlabs"]
    from parallel_core.comfyui.controlnet_config import config_of

    assert config_of(network, None)
    network.main_model_double += 1
    assert not config_of(network, None)


@torch.inference_mode()
def check_memory(plan):
    """Return what the memory model expects of a rank's stale history, and what there is."""
    guided = Guided(["union", "union"])
    with guided.on_this_rank(plan) as (engine, placed, call):
        call(0)
        mode = engine._split.decide(StepInfo(0, 1, -1, None), chained(guided), None)
        histories = [own.stale_mode.history for own in (mode, *mode.controlnets)]
        kept = sum(message.received.nbytes for h in histories for message, _ in h.messages)
        blocks, width = stack_size(placed.networks["union"])
        shape = guided.inputs["x"].shape
        alone = footprint_of(engine.model_plan, shape, 4, text_tokens=7)
        sizes = [ControlNetSize(0, 2 * blocks, width)]
        footprint = with_controlnets(alone, engine.model_plan, shape, sizes)
    assert footprint.activations == 2 * 4 * (2 * 20 * 80 * 4)  # Each block leaves a residual.
    return RankMemory(footprint, plan).state().stale, kept


def chained(guided):
    inputs, chain = guided.at(1)
    return inputs | {CONTROLNETS: [arguments | {"number": "union"} for arguments in chain]}


def test_the_memory_model_counts_each_use_of_a_controlnet(ranks):
    expected, kept = ranks(2, check_memory, Plan(patch=2, warmup_steps=0))[0]
    assert expected == pytest.approx(kept, rel=0.1)
