"""Feature caches in the library: what is skipped, what is predicted, and that ranks agree."""

import copy
import itertools
import logging
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import random_models
from families import FAMILIES
from parallel_core import Plan, library, parallelize
from parallel_core.caching import signals
from parallel_core.caching.decision import MOST_SKIPS_IN_A_ROW, Decider
from parallel_core.caching.predictor import FeatureCache
from parallel_core.comm.group import Group
from parallel_core.layers.branch_state import StepInfo
from parallel_core.policies import comfy_flux, comfy_hunyuan, comfy_wan, policy_for
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full
METHODS = {
    "teacache": {"cache": "teacache", "cache_threshold": 0.3},
    "first_block": {"cache": "first_block", "cache_threshold": 0.3},
    "taylorseer": {"cache": "taylorseer", "cache_order": 2},
    "per block": {"cache": "taylorseer", "cache_per_block": True},
}
NEUTRAL = {"teacache": "threshold", "first_block": "threshold"}
FLUX = "comfy flux, everything"


class Run:
    """Calls of one model under a plan, with a record of the steps at which no attention ran."""

    def __init__(self, name, **fields):
        self.whole, self.call = TINY[name]()
        self.part = parallelize(copy.deepcopy(self.whole), Plan(**fields))
        self.skipped, self._ran = [], False
        policy = policy_for(self.part)
        block = policy.stacks[-1].blocks_of(self.part)[-1].module
        # The largest weight is in the MLP or the attention. Its forward runs only if they do.
        linears = [m for n, m in block.named_modules() if hasattr(m, "in_features")]
        names = {module: name for name, module in block.named_modules()}
        self._watched = max(
            (
                m
                for m in linears
                if not any(w in names[m].lower() for w in ("mod", "norm", "adaln"))
            ),
            key=lambda layer: layer.weight.numel(),
        ).weight

    @torch.no_grad()
    def step(self, step, **changes):
        run = self

        class Watch(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, func, types, args=(), kwargs=None):
                run._ran |= func is torch.nn.functional.linear and args[1] is run._watched
                return func(*args, **kwargs or {})

        self._ran = False
        with Watch():
            output = self.call(self.part, **moving(step) | changes)
        self.skipped += [step] * (not self._ran)
        return output

    def all(self, steps=8):
        return torch.stack([self.step(step) for step in range(steps)])

    @torch.no_grad()
    def exact(self, step, **changes):
        return self.call(self.whole, **moving(step) | changes)


def moving(step):
    return {"time": 0.9 - 1e-5 * step, "shift": 0.01 * step**1.5}


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name == "teacache" else full) for name in METHODS]
)
@pytest.mark.parametrize("name", TRANSFORMERS)
def test_neutral_settings_are_exact_and_so_is_a_skip_at_rest(name, method):
    neutral = {"cache_threshold": 0} if method in NEUTRAL else {"cache_interval": 1}
    run = Run(name, **METHODS[method] | neutral)
    for step in (0, 5, 6):
        runs = run.part.forward._runs
        runs.last = runs.last._replace(step=step - 1)
        assert relative_error(run.step(step), run.exact(step)) < TOLERANCE
    assert not run.skipped

    # A ControlNet's residuals are then in the cached feature, and must not be added again.
    run = Run(name, **METHODS[method])
    for step in range(7):
        rest = {"shift": 0, "time": 0.9 - 1e-7 * step}
        output = run.step(step, **rest)
        if run.skipped:
            break
    assert run.skipped
    assert relative_error(output, run.exact(step, **rest)) < TOLERANCE


def check_same_as_one(name, method, fields):
    alone, split = Run(name, **METHODS[method]), Run(name, **METHODS[method], **fields)
    assert relative_error(outputs := split.all(), alone.all()) < TOLERANCE
    assert split.skipped == alone.skipped != []
    step = split.skipped[-1]
    assert relative_error(outputs[step], split.exact(step)) > 10 * TOLERANCE


def splits():
    """The subset turns through families, methods and splits, and takes Flux with each method."""
    three = [{"ulysses": 3}, {"tp": 3}, {"ring": 3}, {"patch": 3, "patch_mode": "sync"}, {"tp": 3}]
    for index, name in enumerate(TRANSFORMERS):
        for offset, method in enumerate(METHODS):
            marks = [] if 2 * offset == index % 8 else [full]
            yield pytest.param(name, method, three[(index + offset) % 5], marks=marks)
    for method in METHODS:
        yield FLUX, method, {"ulysses": 2}
        yield FLUX, method, {"ring": 2, "cfg": 2}
        yield pytest.param(FLUX, method, {"ulysses": 2, "tp": 2}, marks=full)
        for name, split in itertools.product(TRANSFORMERS, ("ring", "tp")):
            marks = [] if name == FLUX and (split == "tp") == (method in NEUTRAL) else [full]
            yield pytest.param(name, method, {"micro_batches": 2, split: 2}, marks=marks)


@pytest.mark.parametrize(("name", "method", "fields"), list(splits()), ids=str)
@pytest.mark.quick_cases("3}", "'sync'}")
def test_ranks_skip_the_steps_that_one_device_skips(ranks, name, method, fields):
    ranks(Plan(**fields).world_size, check_same_as_one, name, method, fields)


def outputs_of(layers, function):
    found = {}
    hooks = [m.register_forward_hook(lambda m, _, y: found.update({m: y.clone()})) for m in layers]
    function()
    for hook in hooks:
        hook.remove()
    return found


def with_outputs(outputs, function):
    hooks = [layer.register_forward_hook(lambda m, *_: outputs[m](m)) for layer in outputs]
    result = function()
    for hook in hooks:
        hook.remove()
    return result


def test_teacache_adds_the_last_residual_to_this_steps_embedding():
    run = Run("diffusers pixart", **METHODS["teacache"])
    first, last = run.whole.pos_embed, run.whole.transformer_blocks[-1]
    before, now = (outputs_of([first, last], lambda s=s: run.exact(s)) for s in (0, 1))
    by_hand = {last: lambda _: now[first] + before[last] - before[first]}
    assert relative_error(run.all(2)[1], with_outputs(by_hand, lambda: run.exact(1))) < TOLERANCE


def test_per_block_extrapolates_each_layer_and_applies_this_steps_gates():
    run = Run("diffusers pixart", **METHODS["per block"])
    layers = [m for b in run.whole.transformer_blocks for m in (b.attn1, b.attn2, b.ff)]
    times = [{"time": 900 - 60 * step} for step in range(4)]
    one, two = (outputs_of(layers, lambda s=s: run.exact(s, **times[s])) for s in (1, 2))
    by_hand = dict.fromkeys(layers, lambda layer: 2 * two[layer] - one[layer])
    *_, output = (run.step(step, **times[step]) for step in range(4))
    assert run.skipped == [3]
    assert (
        relative_error(output, with_outputs(by_hand, lambda: run.exact(3, **times[3]))) < TOLERANCE
    )


@given(st.integers(0, 4), st.lists(st.floats(0.3, 5), min_size=7, max_size=7), st.integers(0, 99))
def test_predictor_is_exact_on_polynomials_at_uneven_gaps(order, gaps, seed):
    generator = torch.Generator().manual_seed(seed)
    coefficients = torch.randn(order + 1, 6, generator=generator)

    def feature(position):
        return sum(c * (position / 10) ** power for power, c in enumerate(coefficients.double()))

    cache, position = FeatureCache((), order), 0.0
    for gap in gaps:
        cache.will_compute(position)
        cache.record("x", feature(position))
        position += gap
    cache.will_skip(position)
    assert relative_error(cache.predict("x"), feature(position)) < TOLERANCE


def test_a_repeated_position_and_an_earlier_runs_nan_do_no_harm():
    cache = FeatureCache((), order=2)
    cache.record("x", torch.tensor([math.nan]))
    cache.restart()
    for position in (1.0, 1.0):
        cache.will_compute(position)
        cache.record("x", torch.tensor([3.0]))
    cache.will_skip(2.0)
    assert cache.predict("x") == 3


def decisions(changes, curve=signals.PLAIN, steps=None, **fields):
    decider, signature = Decider(Plan(**fields), Group()), ((torch.Size([1]), None),)
    found = []
    for step, change in enumerate(changes):
        sums = torch.tensor([[change], [1.0]], dtype=torch.float64)
        step_info = StepInfo(0, step, -step, None, steps=steps)
        found.append(decider.decide(step_info, signature, curve, lambda _, s=sums: s, bool)[1])
    return "".join(".s"[skip] for skip in found)


def test_teacache_accumulates_and_first_block_does_not():
    changes = [0, 0.08, 0.08, 0.08, 0.08, 0.5, 0.1, 0.0]
    assert decisions(changes, steps=8, cache="teacache") == ".ss.s.s."
    assert decisions(changes, cache="first_block", cache_threshold=0.09) == ".ssss..s"
    assert decisions([0] * 7, cache="teacache") == "." + "s" * MOST_SKIPS_IN_A_ROW + ".s"
    assert decisions([0] * 10, steps=10, cache="taylorseer") == "...ss.ss.."
    assert decisions([0, math.nan, 0], cache="teacache") == "..s"


def test_a_fit_that_goes_negative_computes():
    assert comfy_wan.FIT_14B(0.2) == pytest.approx(-188, abs=1)
    changes = [0.02] * 5 + [0.2, 0.02, 0.02]
    assert decisions(changes, comfy_wan.FIT_14B, cache="teacache") == "......s."


@pytest.mark.parametrize(
    ("family", "changes", "inputs", "curve"),
    [
        ("flux-small", {}, {}, comfy_flux.FLUX_FIT),
        ("flux-small", {}, {"ref_latents": [0]}, comfy_flux.KONTEXT_FIT),
        ("flux2-small", {}, {}, signals.PLAIN),
        ("hunyuan-small", {}, {}, comfy_hunyuan.HUNYUAN_FIT),
        ("hunyuan15-small", {}, {}, signals.PLAIN),
        ("wan", {"dim": 1536, "num_heads": 12}, {}, comfy_wan.FIT_1B),
        ("wan", {}, {}, comfy_wan.FIT_14B),
        ("wan", {"model_type": "i2v"}, {"x": torch.zeros(60, 104)}, comfy_wan.FIT_IMAGE_480P),
        ("wan", {"model_type": "i2v"}, {"x": torch.zeros(90, 160)}, comfy_wan.FIT_IMAGE_720P),
        ("wan", {"dim": 3072, "num_heads": 24}, {}, signals.PLAIN_TIME),
        ("sd3-small", {}, {}, signals.PLAIN),
    ],
)
def test_each_model_gets_its_own_fit(family, changes, inputs, curve):
    model = random_models.build(FAMILIES[family].sized(**changes))
    assert policy_for(model).signal.curve(model, inputs) is curve


def check_one_shard_moves(method, fields):
    """Between the steps only the first rank's tokens, or only its sample, change."""
    shift = torch.zeros(2, 4, 6, 4)
    (shift[:1] if "cfg" in fields else shift[:, :, :2]).fill_(1)

    def second_step(threshold, **plan):
        run, ratios = Run("diffusers pixart", cache=method, cache_threshold=threshold, **plan), []
        group = run.part.forward._mesh.cpu_group
        total = group.all_reduce
        group.all_reduce = lambda own: (ratios.append(float((own[0] / own[1]).max())), total(own))[
            1
        ]
        run.step(0)
        run.step(1, shift=shift)
        return ratios[1], bool(run.skipped)

    whole = second_step(0)[0]
    outcomes = []
    for threshold in (0.95 * whole, 1.05 * whole):
        own, skipped = second_step(threshold, **fields)
        assert skipped == second_step(threshold)[1] == (threshold > whole)
        outcomes.append(own < threshold)
    return outcomes


@pytest.mark.parametrize("method", ["teacache", "first_block"])
def test_one_shard_above_the_threshold_and_the_others_below(ranks, method):
    # What each rank would have decided by itself, just below and just above the whole's change.
    alone = ranks(3, check_one_shard_moves, method, {"ulysses": 3})
    assert alone == [[False, False], [True, True], [True, True]]
    assert ranks(2, check_one_shard_moves, method, {"cfg": 2}) == [[False, True], [True, True]]


def check_traffic(method, fields):
    run = Run("comfy wan", **METHODS[method], **fields)
    traffic, moved = run.part.forward._mesh.traffic, []
    for step in range(7):
        before = traffic.snapshot()
        run.step(step)
        moved.append(traffic.since(before))
    skipped = moved[run.skipped[0]]
    assert not skipped.background_collectives
    return skipped.blocking_collectives, skipped.blocking_bytes


@pytest.mark.parametrize(
    ("method", "fields", "expected"),
    [
        # Two sums for each of two samples, and two thirds of 2 x 18 tokens x 80 channels.
        ("teacache", {"ulysses": 3}, (2, 2 * 4 * 8 * 2 // 3 + 7680)),
        ("taylorseer", {"patch": 3, "warmup_steps": 0}, (1, 7680)),
        ("per block", {"ring": 3}, (1, 7680)),
        ("per block", {"tp": 3}, (0, 0)),
    ],
)
def test_a_skipped_step_sends_only_the_decision_and_the_output(ranks, method, fields, expected):
    assert ranks(3, check_traffic, method, fields) == [expected] * 3


def check_stale_after_a_skip(method):
    run = Run("comfy sd3.5", **METHODS[method], patch=3, warmup_steps=0)
    errors = [relative_error(run.step(step), run.exact(step)) for step in range(7)]
    after = next(step + 1 for step in run.skipped if step + 1 not in run.skipped)
    assert errors[after] < TOLERANCE < errors[after - 1]


@pytest.mark.parametrize("method", METHODS)
def test_stale_patches_run_exact_after_a_skip(ranks, method):
    ranks(3, check_stale_after_a_skip, method)


@pytest.mark.parametrize("method", METHODS)
def test_branches_sizes_and_runs_keep_their_own_state(method):
    expected = Run("comfy flux", **METHODS[method]).all(6)
    run, other = Run("comfy flux", **METHODS[method]), {"context": torch.ones(2, 7, 4096)}
    for step in range(4):
        run.step(step, x=torch.ones(2, 16, 8, 8))
    with pytest.raises(RuntimeError):  # a run that ends in the middle of a call
        run.step(4, x=torch.ones(2, 16, 8, 8), control={"input": [torch.ones(1, 1, 3)]})
        run.step(5, x=torch.ones(2, 15, 8, 8))
    for _ in range(2):
        outputs = [(run.step(step, **other), run.step(step))[1] for step in range(6)]
        assert torch.equal(torch.stack(outputs), expected)


def test_the_last_step_is_computed_and_a_short_run_is_warned_of(caplog):
    caplog.set_level(logging.INFO, "distri")
    run = Run("diffusers flux", cache="taylorseer", cache_threshold=0.1)
    for step, time in enumerate([1, 0.9, 0.8, 0.7, 0.4]):
        run.step(step, time=time)
    assert run.skipped == [3]
    assert "taylorseer has no use for threshold" in caplog.text
    assert "order 1) skipped 1 of 5 steps" in caplog.text
    assert "only 5 steps" in caplog.text


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cache": "magcache"}, "'magcache'. Use one of: teacache"),
        *(
            ({"cache_threshold": value}, "from 0 to 10")
            for value in (-0.5, 11, math.nan, "1", True)
        ),
        *(({"cache_order": value}, "order is .* from 0 to 4") for value in (-1, 5, 1.0)),
        ({"cache_interval": 0}, "interval is 0.* from 1 to 100"),
        ({"cache_per_block": "no"}, "true or false"),
    ],
)
def test_bad_settings(fields, message):
    with pytest.raises(ValueError, match=message):
        Plan(**fields)


def test_a_model_without_a_stack_and_state_that_cannot_fit(monkeypatch):
    for model in (TINY["comfy unet, two heads"]()[0], torch.nn.Linear(1, 1)):
        with pytest.raises(ValueError, match=r"cannot skip steps of .* no stack.* cache to none"):
            parallelize(model, Plan(cache="teacache"))
    monkeypatch.setattr(library.state_check, "free_bytes", lambda _: 20_000)
    Run("diffusers pixart", **METHODS["taylorseer"]).step(0)
    # Two features of three layers in two blocks, each of 2 x 6 tokens x 40 channels.
    with pytest.raises(ValueError, match=r"is 2.3e-05 GB .* room for 2e-05 GB. Turn per_block off"):
        Run("diffusers pixart", **METHODS["per block"]).step(0)
