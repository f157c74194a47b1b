"""One of the two ranks of against_diffusers.py."""

import argparse
import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from statistics import median
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from diffusers import ContextParallelConfig, FluxTransformer2DModel
from torch import Tensor, nn

from parallel_core import Plan, parallelize
from parallel_core.cli.options import parse_plan
from parallel_core.comm.group import Group
from parallel_core.library.forward import SplitForward
from parallel_core.nested import Inputs
from parallel_core.overrides import Overrides
from parallel_core.plan import is_exact
from two_ranks import join, timed

_IMAGE_TOKENS, _TEXT_TOKENS = 2304, 128
_TOLERANCE = 1e-4
_UNSPLIT, _THEIRS = "one thread", "diffusers' Ulysses"
_THEIRS_ON_GLOO = f"{_THEIRS} over gloo"


class Turn(NamedTuple):
    """A contender on a link, whose transfers take that part of a rank's compute."""

    name: str
    link: float


def build_flux() -> nn.Module:
    torch.manual_seed(0)
    return FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=4).eval()


def random_inputs(batch: int) -> Inputs:
    return {
        "hidden_states": torch.randn(batch, _IMAGE_TOKENS, 64),
        "encoder_hidden_states": torch.randn(batch, _TEXT_TOKENS, 4096),
        "pooled_projections": torch.randn(batch, 768),
        "timestep": torch.full((batch,), 0.5),
        "img_ids": 48 * torch.rand(_IMAGE_TOKENS, 3),
        "txt_ids": torch.zeros(_TEXT_TOKENS, 3),
    }


def with_diffusers_ulysses(model: nn.Module, group: "dist.ProcessGroup | None") -> nn.Module:
    # diffusers takes it for granted that there is an accelerator.
    torch.accelerator.device_count = lambda: 1
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    enable = model.enable_parallelism
    assert callable(enable)
    enable(config=ContextParallelConfig(ulysses_degree=2))
    overrides = Overrides()
    model.register_forward_pre_hook(lambda *_: send_through(group, overrides))
    model.register_forward_hook(lambda *_: overrides.undo())
    return model


def send_through(group: "dist.ProcessGroup | None", overrides: Overrides) -> None:
    """Replace diffusers' two functional collectives, which shared memory lacks, by plain ones."""

    def all_to_all(sent: Tensor, *_: object) -> Tensor:
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    def all_gather(piece: Tensor, dim: int, **_: object) -> Tensor:
        return Group.of(group).gather(piece, dim, [piece.shape[dim]] * 2)

    overrides.set(funcol, "all_to_all_single", all_to_all)
    overrides.set(funcol, "all_gather_tensor", all_gather)


def predict(model: nn.Module, inputs: Inputs) -> Tensor:
    return model(**inputs, return_dict=False)[0]


def received_bytes(model: nn.Module, inputs: Inputs) -> int:
    """Count what the layers of a split model receive in one call, on the rank that gets most."""
    forward = SplitForward.of(model)
    assert forward
    before = forward._mesh.traffic.snapshot()
    predict(model, inputs)
    moved = forward._mesh.traffic.since(before)
    return -int(Group.of(None).all_reduce_min(-moved.blocking_bytes - moved.background_bytes))


def uncompressed_bytes(whole: nn.Module, tp: int, inputs: Inputs) -> int:
    """Count the bytes that set a plan's slow link: those of plain tensor parallel, or ring's."""
    plain = Plan(tp=2) if tp > 1 else Plan(ring=2)
    return received_bytes(parallelize(copy.deepcopy(whole), plain), inputs)


def report(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def check(name: str, plan: Plan, model: nn.Module, inputs: Inputs, expected: Tensor) -> None:
    """Make a contender's first calls, which may prove or compile, and hold it to the result."""
    error = float((predict(model, inputs) - expected).norm() / expected.norm())
    if is_exact(plan) and not error < _TOLERANCE:
        raise SystemExit(f"{name} differs from the unsplit result by {error:.1e}.")
    text = f"  counted     {name}: differs by {error:.1e}"
    if SplitForward.of(model):
        text += f", {received_bytes(model, inputs) / 1e6:.1f} MB received"
    report(text)


def medians(turns: dict[Turn, Callable[[], float]], repeats: int) -> dict[Turn, float]:
    times: dict[Turn, list[float]] = {turn: [] for turn in turns}
    for repeat in range(repeats):
        # The order alternates, so that no contender always follows the same other one.
        for turn in turns if repeat % 2 else reversed(turns):
            times[turn].append(turns[turn]())
    return {turn: median(row) for turn, row in times.items()}


def comparisons(turn: Turn, seconds: dict[Turn, float], plans: dict[str, Plan]) -> str:
    """Put a contender's time beside those of its baselines in the same run."""
    baselines = {_UNSPLIT: Turn(_UNSPLIT, 0)}
    if turn.name != _THEIRS:
        baselines["diffusers'"] = Turn(_THEIRS, turn.link)
    if (plan := plans[turn.name]).micro_batches > 1:
        names = (name for name in plans if plans[name] == replace(plan, micro_batches=1))
        baselines["without micro-batches"] = Turn(next(names, ""), turn.link)
    if turn.link:
        baselines["its free link"] = Turn(turn.name, 0)
    return ", ".join(
        f"{seconds[baseline] / seconds[turn]:.2f} times {words}"
        for words, baseline in baselines.items()
        if baseline in seconds
    )


@torch.no_grad()
def run_rank(user: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    plans = {text: parse_plan(text) for text in user.plan}
    if wrong := [text for text, plan in plans.items() if plan.world_size != 2]:
        raise SystemExit(f"--plan {wrong[0]}: use a plan for two ranks.")
    join(user.transport)
    whole, inputs = build_flux(), random_inputs(user.batch)
    models = {_THEIRS: with_diffusers_ulysses(copy.deepcopy(whole), None)}
    if user.transport == "shm" and 0 in user.link:  # Its own users have only gloo.
        gloo = dist.new_group(backend="gloo")
        assert isinstance(gloo, dist.ProcessGroup)
        models[_THEIRS_ON_GLOO] = with_diffusers_ulysses(copy.deepcopy(whole), gloo)
    models |= {text: parallelize(copy.deepcopy(whole), plan) for text, plan in plans.items()}
    plans |= dict.fromkeys((_THEIRS, _THEIRS_ON_GLOO), Plan(ulysses=2))

    report(f"A batch of {user.batch} over {user.transport}; medians of {user.repeats}")
    expected = predict(whole, inputs)
    for name, model in models.items():
        check(name, plans[name], model, inputs, expected)

    unsplit = partial(timed, lambda: dist.get_rank() or predict(whole, inputs), None)
    rates: dict[Turn, float | None] = {Turn(name, 0): None for name in models if 0 in user.link}
    compute = 0.0
    if slow_links := [link for link in user.link if link]:
        compute = median(unsplit() for _ in range(3)) / 2
        sizes = {tp: uncompressed_bytes(whole, tp, inputs) for tp in {p.tp for p in plans.values()}}
        for link, name in product(slow_links, [_THEIRS, *user.plan]):
            rates[Turn(name, link)] = sizes[plans[name].tp] / (link * compute)
    turns: dict[Turn, Callable[[], float]] = {Turn(_UNSPLIT, 0): unsplit}
    for turn, rate in rates.items():
        turns[turn] = partial(timed, partial(predict, models[turn.name], inputs), rate)
    seconds = medians(turns, user.repeats)

    one_thread = seconds[Turn(_UNSPLIT, 0)]
    report(f"  measured    {_UNSPLIT}: {one_thread * 1e3:.0f} ms")
    for link in user.link:
        part = link * compute / (one_thread / 2)  # The machine's speed may have drifted.
        report(f"Transfers take {part:.2f} of a rank's compute" if link else "Free link")
        for turn in (turn for turn in rates if turn.link == link):
            at_rate = f" at {rate / 1e6:.0f} MB/s" if (rate := rates[turn]) else ""
            time = f"{turn.name}{at_rate}: {seconds[turn] * 1e3:.0f} ms"
            report(f"  measured    {time}, {comparisons(turn, seconds, plans)}")
    dist.destroy_process_group()
