"""The host's side of a run, under ComfyUI's own sampler, with a session that has no workers."""

import importlib
import importlib.util
import math
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import random_models
from environment import ROOT
from families import FAMILIES
from workload import pack_module

FAMILY = FAMILIES["sd35-small"]
NOISE = torch.zeros(1, FAMILY.channels, 8, 8)
STEPS = 3
BIAS = "diffusion_model.x_embedder.proj.bias"
EVEN, UNEVEN = (SimpleNamespace(is_even=even, names=("cpu", "cpu")) for even in (True, False))


class FakeSession:
    """Records what a run asks of its session. Every call gives zeros."""

    job, devices = None, ()

    def __init__(self):
        self.status = pack_module("parallel_core.runtime.host.status").Status()
        self.requests, self.prepared, self.calls = [], [], []
        self.free_bytes = math.inf

    def prepare(self, job, need):
        self.requests.append("prepare")
        self.prepared.append((job, need))

    def call(self, calls):
        self.requests.append("call")
        self.calls += calls.values()
        return {rank: torch.zeros_like(call.inputs["x"]) for rank, call in calls.items()}

    def finish(self):
        self.requests.append("finish")

    def free_bytes_for_state(self):
        return self.free_bytes

    def spare_bytes(self):
        return math.inf

    def held_bytes(self, *_):
        return 0

    def release(self, *_):
        pass

    evict = discard = release


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    random_models.import_comfy()
    file = tmp_path_factory.mktemp("models") / "sd35.safetensors"
    return random_models.write_model(file, "sd35-small")


@pytest.fixture
def session(path):
    return FakeSession()


@pytest.fixture
def model(path, session):
    """A MODEL whose planner measures no machine and gives no advice, unless a test sets them."""
    import comfy.model_management

    adapter = pack_module("nodes.remote_model.comfy_adapter").ComfyAdapter()
    comparisons = mock.Mock(**{"measured.return_value": [], "gain_of.return_value": None})
    services = pack_module("nodes.remote_model.host").HostServices
    host = services(adapter, session, None, None, None, comparisons)
    source = pack_module("parallel_core.comfyui.source").Source("diffusion_models", str(path))
    loaded = pack_module("parallel_core.comfyui.loader").load(source)
    patcher = pack_module("nodes.remote_model.patcher").RemotePatcher.adopt(loaded, source, host)
    patcher.remote.planner = mock.Mock(
        **{"machine_for.return_value": None, "advise.return_value": None}
    )
    patcher.remote.planner.is_outdated.return_value = False
    patcher.remote.planner.with_last_micro_batches.side_effect = lambda plan, _: plan
    patcher.remote.prover = mock.Mock(**{"known.return_value": verdict_of("verified")})
    yield patcher.with_settings(devices=("cpu", "cpu"))
    comfy.model_management.unload_all_models()


def sample(model, after_step=lambda: None, steps=STEPS, cfg=5.0):
    """Sample with two prompts that ComfyUI cannot batch, so that each step makes two calls."""
    import comfy.sample

    def prompt(tokens):
        pooled = {"pooled_output": torch.zeros(1, FAMILY.pooled_width)}
        return [[torch.zeros(1, tokens, FAMILY.context_width), pooled]]

    comfy.sample.sample(
        model, NOISE, steps, cfg, "euler", "simple", prompt(3), prompt(7), NOISE,
        callback=lambda *_: after_step(), disable_pbar=True, seed=0,
    )  # fmt: skip


def begin(model):
    model.load(model.load_device)
    run = model.remote.open_run(NOISE.shape, {"positive": []})
    assert run.phase.name == "NEW"
    run.begin()
    return run


def advice_for(**plan):
    machine = SimpleNamespace(names=("cpu", "cpu"), link_for=lambda _: None)
    option = SimpleNamespace(plan=pack_module("parallel_core.plan").Plan(**plan), machine=machine)
    option.prediction, option.is_streamed = SimpleNamespace(exposed_fraction=1), False
    return SimpleNamespace(option=option, reason=None, warning=None, speedup=None)


@pytest.mark.parametrize(
    ("machine", "shares", "phase", "requests"),
    [
        (None, (), "RUNNING", ["prepare"]),
        (EVEN, (), "REVIEWING", ["prepare"]),
        (UNEVEN, (2, 1), "REVIEWING", ["prepare"]),
        (UNEVEN, (), "PLANNING", []),
    ],
)
def test_workers_load_at_once_unless_the_shares_are_open(
    model, session, machine, shares, phase, requests
):
    model.remote.planner.machine_for.return_value = machine
    run = begin(model.configured(ulysses=2).with_settings(shares=shares))
    assert (run.phase.name, session.requests) == (phase, requests)


def test_auto_plans_once_and_before_the_prompts_are_batched(model, session):
    planner, phases = model.remote.planner, []
    planner.machine_for.return_value, planner.advise.return_value = EVEN, advice_for(cfg=2)
    sample(model.with_settings(auto=True), lambda: phases.append(model.remote.run.phase.name))
    assert phases == ["RUNNING"] * STEPS
    assert planner.advise.call_count == 1
    assert planner.advise.call_args.args[-2].prompts == 2
    # One round for each step shows that even the first step's two calls were paired.
    assert session.requests == ["prepare", *["call"] * STEPS, "finish"]
    assert {call.job.plan.cfg for call in session.calls} == {2}


def verdict_of(outcome):
    return pack_module("parallel_core.proof.verdict").Verdict(outcome, "as this test says")


def test_a_call_that_waits_for_its_partner_follows_a_change_of_plan(model, session):
    planner, prover = model.remote.planner, model.remote.prover
    planner.machine_for.return_value = EVEN
    first_choice = advice_for(cfg=2, ulysses=2)
    first_choice.option.machine.names = ("cpu",) * 4
    planner.advise.side_effect = [first_choice, advice_for(tp=2)]
    # The two prompts are of two kinds, and only the second fails under the first plan.
    outcomes = ["verified", "failed", "verified", "verified"]
    prover.known.side_effect = map(verdict_of, outcomes)
    proofs = pack_module("nodes.remote_model.run_proofs")
    with mock.patch.object(proofs, "kind_of_call", lambda inputs: inputs["context"].shape):
        sample(model.with_settings(auto=True, devices=("cpu",) * 4))
    assert [call.job.plan.tp for call in session.calls] == [2] * 2 * STEPS


def test_without_a_proof_a_written_policy_runs_and_an_inferred_one_does_not(model, session):
    model.remote.prover.known.return_value = verdict_of("unverified")
    split = model.configured(ulysses=2)
    sample(split)
    assert len(session.calls) == 2 * STEPS
    assert session.status.snapshot(None, {})["run"]["verified"] is False

    model_plan = model.remote.model_plans.checked(split.settings.plan)
    inferred = mock.patch.object(model_plan, "policy", replace(model_plan.policy, is_inferred=True))
    with inferred, pytest.raises(ValueError, match=r"not verified.* may not run without a proof"):
        sample(split)
    assert len(session.calls) == 2 * STEPS


def test_a_sampler_that_calls_the_model_by_itself_gets_a_plan_too(model, session):
    planner = model.remote.planner
    planner.machine_for.return_value, planner.advise.return_value = EVEN, advice_for(ulysses=2)
    run = begin(model.with_settings(auto=True))
    args, named = random_models.random_inputs(FAMILY, 2, (8, 8), torch.float32)
    model.model.diffusion_model(*args, **named, transformer_options={"cond_or_uncond": [1, 0]})
    step = planner.advise.call_args.args[-2]
    assert (step.prompts, len(step.inputs["x"])) == (2, 1)
    assert (run.phase.name, session.requests) == ("RUNNING", ["prepare", "call"])
    assert session.calls[0].job.plan.ulysses == 2


def test_a_review_leaves_the_users_plan(model, session):
    planner = model.remote.planner
    planner.machine_for.return_value, planner.advise.return_value = EVEN, advice_for(cfg=2)
    sample(model.configured(ulysses=2))
    assert planner.advise.call_count == session.requests.count("prepare") == 1
    assert {(call.job.plan.ulysses, call.job.plan.cfg) for call in session.calls} == {(2, 1)}


@pytest.mark.parametrize("outcome", ["verified", "unverified", "failed"])
def test_the_planners_micro_batches_run_only_if_verified(model, session, outcome, monkeypatch):
    monkeypatch.setenv("DISTRI_IGNORE_PROOF", "1")  # That is for the user's own plans.
    planner, prover = model.remote.planner, model.remote.prover
    planner.machine_for.return_value = EVEN
    planner.advise.side_effect = [advice_for(ring=2, micro_batches=2), advice_for(ring=2)]
    prover.known.side_effect = [verdict_of(outcome), *[verdict_of("verified")] * 2]
    sample(model.configured(ring=2).with_settings(micro_batches=0))
    counts = [call.job.plan.micro_batches for call in session.calls]
    assert counts == [2 if outcome == "verified" else 1] * 2 * STEPS
    assert planner.give_up_micro_batches.called == (outcome != "verified")


def test_the_users_own_micro_batches_are_named_if_the_proof_fails(model):
    model.remote.prover.known.return_value = None
    model.remote.prover.prove.side_effect = lambda _, claims, *__: {claims[0]: verdict_of("failed")}
    for count, remedy in ((2, "Set micro_batches to 1, or use tensor"), (1, "refused. Use tensor")):
        with pytest.raises(ValueError, match=remedy):
            sample(model.configured(ring=2, micro_batches=count))


def test_auto_plans_again_if_the_transport_fails_as_the_workers_join(model, session):
    planner = model.remote.planner
    over_nccl, over_gloo = SimpleNamespace(**vars(EVEN), rate=9), EVEN
    planner.machine_for.side_effect = [over_nccl, over_gloo]
    planner.is_outdated.side_effect = lambda m: m is over_nccl and bool(session.prepared)
    planner.advise.side_effect = [advice_for(tp=2), advice_for(ring=2)]
    sample(model.with_settings(auto=True))
    assert [call.args[2] for call in planner.advise.call_args_list] == [over_nccl, over_gloo]
    assert {call.job.plan.ring for call in session.calls} == {2}


def test_auto_takes_another_codec_if_the_bases_do_not_fit_and_a_set_node_refuses(model, session):
    machines, remote = pack_module("parallel_core.planning.machine"), model.remote
    card = machines.Device("cpu", machines.Speed(*[1e9] * 5, 0, 0))
    # On a faster link 4bit would do, and on a slower one a single card would win.
    machine = machines.Machine((card, card), machines.Link(4e5, 0))
    auto_plan = pack_module("nodes.remote_model.auto_plan")
    planner = auto_plan.AutoPlanner(model.model, remote.dtypes, remote.host, remote.model_plans)
    planner.machine_for, planner.is_outdated = lambda *_: machine, lambda _: False
    remote.planner = planner
    remote.prover.known.return_value = None
    remote.prover.prove.side_effect = lambda _, claims, *__: dict.fromkeys(
        claims, verdict_of("verified")
    )

    def codecs_of(model):
        session.calls.clear()
        sample(model, steps=10, cfg=1.0)
        return [call.job.plan.compression for call in session.calls]

    auto = model.with_settings(auto=True, allow_approximate=True)
    assert codecs_of(auto) == ["residual"] * 10
    session.free_bytes = 0
    assert codecs_of(auto) == ["4bit"] * 10
    assert "more bases than fit" in session.status.snapshot(None, {})["run"]["reason"]
    with pytest.raises(ValueError, match="Use compression 4bit"):
        codecs_of(model.configured(ring=2, compression="residual"))


def test_a_clone_loaded_in_mid_run_brings_its_loras_and_keeps_the_chosen_plan(model):
    planner = model.remote.planner
    planner.machine_for.return_value, planner.advise.return_value = EVEN, advice_for(ulysses=2)
    model = model.with_settings(auto=True)
    run = begin(model)
    run.plan(mock.Mock(kind="a step"))
    with_lora(model).load(model.load_device)
    assert (list(run.job.lora_patches), run.job.plan.ulysses) == ([BIAS], 2)


def with_lora(model):
    clone = model.clone()
    clone.add_patches({BIAS: (torch.ones_like(model.model.get_parameter(BIAS)),)})
    return clone


def test_hook_loras_hold_only_while_their_hooks_do(model):
    run = begin(with_lora(model))
    own = run.job
    hooks = SimpleNamespace(hooks=[SimpleNamespace(hook_ref="hook", strength=0.5)])
    patch = (0.5, (torch.ones_like(model.model.get_parameter(BIAS)),), 1.0, None, None)
    with mock.patch.object(model, "get_combined_hook_patches", return_value={BIAS: [patch]}):
        run.use_hooks(model, hooks)
    assert [strength for strength, *_ in run.job.lora_patches[BIAS]] == [1.0, 0.5]
    assert run.job.lora_patches_id != own.lora_patches_id
    run.use_hooks(model, None)
    assert run.job is own


def test_a_second_branch_reserves_more_and_the_next_run_starts_with_that(model, session):
    model = model.configured(patch=2, patch_mode="displaced")
    sample(model)
    assert session.requests == ["prepare", "call", "prepare", *["call"] * 5, "finish"]
    sample(model)
    one_branch, two_branches, second_run = (need.min_bytes for _, need in session.prepared)
    assert one_branch < two_branches == second_run


def test_each_run_is_new_and_is_closed_even_if_it_fails(model, session):
    runs, target = [], SimpleNamespace(value="before")

    def fail():
        runs.append(model.remote.run)
        runs[-1].overrides.set(target, "value", "during")
        raise KeyError("a preview")

    for _ in range(2):
        with pytest.raises(KeyError):
            sample(model.configured(cfg=2), fail)
        assert (model.remote.run, runs[-1].phase.name, target.value) == (None, "CLOSED", "before")
    assert session.requests == ["prepare", "call", "finish"] * 2
    assert len({call.step_info.run for call in session.calls}) == 2


def test_a_run_that_cannot_begin_is_closed(model, session):
    session.prepare = mock.Mock(side_effect=ValueError("no workers"))
    with pytest.raises(ValueError, match="no workers"):
        sample(model.configured(cfg=2))
    assert (model.remote.run, session.requests) == (None, ["finish"])


def test_a_run_that_comfyui_never_cleaned_up_is_closed_by_the_next(model):
    model = model.configured(cfg=2)
    abandoned = begin(model)
    sample(model)
    assert abandoned.phase.name == "CLOSED"


def test_weights_cannot_be_read_as_if_loading_had_merged_their_loras(model):
    model = with_lora(model.configured(cfg=2))
    model.load(model.load_device)
    with pytest.raises(ValueError, match="reading weights with their LoRAs"):
        model.model_state_dict()
    sample(model)
    assert BIAS in model.model_state_dict()


def test_only_an_explicit_call_makes_the_session_and_listens(path, monkeypatch):
    monkeypatch.setenv("DISTRI_LISTEN", "127.0.0.1:29600")
    monkeypatch.setenv("DISTRI_SECRET", "a secret that is long enough")
    listen = mock.Mock(side_effect=OSError("no socket is opened in this test"))
    monkeypatch.setattr("socket.create_server", listen)
    spec = importlib.util.spec_from_file_location("unstarted_pack", ROOT / "__init__.py")
    monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))
    for name in ("cards", "loader", "routes", "set_nodes", "remote_model.host"):
        module = importlib.import_module(f"{spec.name}.nodes.{name}")
    with pytest.raises(RuntimeError, match="start_host"):
        module.current_host()
    assert not listen.called
    assert module.start_host() is module.start_host() is module.current_host()
    assert listen.call_count == 1
