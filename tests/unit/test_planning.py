"""The planner on described hardware, and its counts against those of the real layers."""

import json
import math
import platform
from dataclasses import astuple, replace
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import random_models
from counting import steady_traffic
from families import FAMILIES
from parallel_core import Plan, nested
from parallel_core.comm.transport import GLOO, SHARED_MEMORY, transport_named
from parallel_core.engine.model_plan import sharding_for
from parallel_core.plan import DEGREES, describe, is_exact, split_pictures
from parallel_core.planning.advice import choose, review
from parallel_core.planning.choice import all_options, fastest
from parallel_core.planning.cost import RankCost, predict, waiting_seconds
from parallel_core.planning.machine import Device, Link, Machine, Speed
from parallel_core.planning.memory import WeightBytes
from parallel_core.planning.model_plans import ModelPlans
from parallel_core.runtime.host.interface import StandaloneHost
from parallel_core.runtime.host.profiler import HardwareProfiler
from parallel_core.runtime.host.session import Session
from support.clocked_link import ClockedLink
from support.tiny_av_models import CASES
from support.tiny_models import TINY
from workload import Case, as_one_rank, busiest_rank, guessing_for

full = pytest.mark.full
META = torch.device("meta")
# Round figures below the makers' data sheets, in 16 bits.
RTX_4090 = Speed(150e12, 120e12, 140e12, 0.8e12, 12e9, 3e-6, 25e-6)
RTX_3060 = Speed(25e12, 22e12, 24e12, 0.3e12, 12e9, 3e-6, 25e-6)
H100 = Speed(650e12, 450e12, 550e12, 2.5e12, 40e9, 3e-6, 25e-6)
NVLINK, PCIE, SLOW = Link(200e9, 15e-6), Link(12e9, 30e-6), Link(3e9, 50e-6)
IMAGE, SMALL, VIDEO = (128, 128), (64, 64), (16, 60, 106)


def machine(count, speed=RTX_4090, gigabytes=40, link=PCIE):
    cards = tuple(Device(f"cuda:{i}", speed, gigabytes * 1e9) for i in range(count))
    return Machine(cards, link if count > 1 else None)


def on_meta(name, size, pictures=1):
    network = random_models.build(name, torch.float16).to(META)
    family = replace(FAMILIES[name], guided=False)
    return network, Case(family, size, pictures).inputs(network, torch.float16, META)


@cache
def workload(name, size, prompts=1, pictures=1):
    if prompts > 1:
        return replace(workload(name, size, pictures=pictures), prompts=prompts)
    network = random_models.build(name, torch.float16).to(META)
    job, _ = Case(FAMILIES[name], size, pictures).for_the_planner(network, torch.float16)
    return with_activations(replace(job, prompts=1), 2e9)


def with_activations(job, nbytes):
    return replace(job, footprint=replace(job.footprint, activations=nbytes))


def advice(job, hardware, **options):
    def allows(plan):
        return not job.work.rows or plan.ulysses * plan.ring * plan.micro_batches == 1

    allowed = partial(all_options, allows=allows, **options)
    forbidden = None if options.get("approximate") else partial(allowed, approximate=True)
    return choose(job, hardware, allowed, approximate_options_for=forbidden)


def degrees(job, hardware, **options):
    plan = advice(job, hardware, **options).option.plan
    return {n: d for n in DEGREES if (d := getattr(plan, n)) > 1}


@pytest.mark.parametrize("link", [NVLINK, PCIE, SLOW])
@pytest.mark.parametrize("approximate", [False, True])
def test_cfg_parallel_comes_first(link, approximate):
    for job in (workload("sdxl", IMAGE, 2), workload("wan", VIDEO, 2)):
        assert degrees(job, machine(2, link=link), approximate=approximate) == {"cfg": 2}
        assert degrees(job, machine(4, link=link), approximate=approximate)["cfg"] == 2


@pytest.mark.parametrize("count", [2, 4, 8])
def test_ulysses_for_video(count):
    for hardware in (machine(count, H100, 80, NVLINK), machine(count)):
        assert degrees(workload("hunyuan", VIDEO), hardware) == {"ulysses": count}
    assert degrees(workload("wan", VIDEO, 2), machine(8, H100, 80, NVLINK)) == {
        "cfg": 2,
        "ulysses": 4,
    }


def test_tensor_parallel_or_offload_when_the_weights_do_not_fit():
    flux = workload("flux", IMAGE)
    assert flux.weights.total == pytest.approx(23.8e9, rel=0.01)
    assert degrees(flux, machine(2, gigabytes=15)) == {"tp": 2}
    assert degrees(flux, machine(2, gigabytes=40, link=NVLINK)) == {"ulysses": 2}
    # A video step is so long that streaming hides behind it.
    video = advice(workload("hunyuan", VIDEO), machine(2, gigabytes=15)).option
    assert (video.plan.ulysses, video.prediction.streamed > 10e9) == (2, True)


def test_one_card_for_a_small_image_over_a_slow_link():
    for name in ("flux", "sdxl"):
        chosen = advice(workload(name, SMALL), machine(2, link=SLOW))
        assert (chosen.option.plan.world_size, chosen.speedup) == (1, 1)
        assert "waiting on a link of 3 GB/s" in chosen.reason
    assert (
        "slower than one"
        in review(workload("flux", SMALL), Plan(tp=2), machine(2, link=SLOW)).warning
    )
    assert review(workload("hunyuan", VIDEO), Plan(ulysses=2), machine(2)).warning is None


def test_approximate_plans_only_if_allowed_and_compression_before_stale_keys():
    job, hardware = workload("sdxl", (256, 256)), machine(2, link=SLOW)
    assert is_exact(advice(job, hardware).option.plan)
    chosen = advice(job, hardware, approximate=True).option
    assert chosen.plan.patch_mode == "sync" and chosen.plan.compression in ("4bit", "residual")
    stale = predict(job, replace(chosen.plan, patch_mode="displaced"), hardware)
    assert stale.seconds < chosen.prediction.seconds
    # Where no codec is enough, stale keys are still taken.
    slowest = machine(2, link=Link(0.7e9, 50e-6))
    assert advice(job, slowest, approximate=True).option.plan.patch_mode != "sync"


@pytest.mark.parametrize("name", ["sdxl", "flux"])
def test_a_run_of_few_steps_gets_nothing_that_rests_on_the_last_step(name):
    def rests_on_it(steps):
        job, slowest = replace(workload(name, IMAGE), steps=steps), Link(0.7e9, 50e-6)
        options = all_options(job, machine(2, link=slowest), lambda _: True, approximate=True)
        plans = [option.plan for option in options]
        assert any(plan.compression == "4bit" for plan in plans)
        return {(p.compression == "residual", p.patch_mode != "sync") for p in plans}

    assert rests_on_it(8) == {(False, False)} and rests_on_it(9) > {(True, False), (False, True)}


def test_a_compressed_ring_wins_a_tie_with_ulysses_which_rounds_more():
    job, hardware = workload("flux", IMAGE), machine(2, link=SLOW)
    options = all_options(job, hardware, lambda plan: plan.patch == 1, approximate=True)
    tied = replace(options[0].prediction, seconds=1)
    same = [replace(o, prediction=tied) for o in options if o.plan.compression == "4bit"]
    assert any(option.plan.ulysses == 2 for option in same) and fastest(same).plan.ring == 2


@pytest.mark.parametrize(("quantises_attention", "ring"), [(False, 2), (True, 1)])
def test_a_tie_with_micro_batches_goes_to_the_faster_unless_only_ulysses_has_the_kernel(
    quantises_attention, ring
):
    job = replace(workload("wan", VIDEO), quantises_attention=quantises_attention)
    options = all_options(job, machine(2, link=SLOW), lambda plan: plan.patch == 1)
    best = min(options, key=lambda option: option.prediction.seconds)
    assert best.plan.ring == 2 and best.plan.micro_batches > 1
    assert fastest(options).plan.ring == ring


def test_an_exact_plan_wins_a_tie():
    job, hardware = workload("wan", VIDEO), machine(2, link=Link(6e9, 30e-6))
    options = all_options(job, hardware, lambda _: True, approximate=True)
    assert not is_exact(min(options, key=lambda option: option.prediction.seconds).plan)
    assert is_exact(advice(job, hardware, approximate=True).option.plan)


def test_micro_batches_only_where_they_are_clearly_faster_and_allowed():
    flux, slow = workload("flux", IMAGE), machine(2, link=Link(6e9, 30e-6))
    assert advice(flux, slow).option.plan.micro_batches > 1
    assert advice(flux, machine(2, link=NVLINK)).option.plan.micro_batches == 1

    def reviewed(plan, hardware, **options):
        return review(flux, plan, hardware, **options).option.plan.micro_batches

    for plan in (Plan(ring=2), Plan(ulysses=2), Plan(tp=2)):
        assert reviewed(plan, slow, chooses_micro_batches=True) > 1
        assert reviewed(plan, slow, chooses_micro_batches=True, allows=lambda _: False) == 1
        assert reviewed(plan, machine(2, link=NVLINK), chooses_micro_batches=True) == 1
        assert reviewed(plan, slow) == 1
        assert reviewed(replace(plan, micro_batches=7), slow) == 7


def test_micro_batches_and_codecs_cost_time_and_so_does_the_lack_of_nccl():
    job, free = workload("flux", IMAGE), machine(2, link=Link(1e18, 0))
    plans = [Plan(ring=2, micro_batches=count) for count in (1, 2, 4)]
    plain, two, four = (predict(job, plan, free).seconds for plan in plans)
    reread = 17.2e9 / RTX_4090.memory  # Flux's blocks have so many bytes beside modulation.
    assert plain + reread < two < four - 2 * reread
    assert predict(job, Plan(ring=2, compression="4bit"), free).seconds > plain
    assert predict(job, plans[1], replace(free, transport=SHARED_MEMORY)).seconds > two


@pytest.mark.parametrize("link", [PCIE, SLOW, None])
def test_the_pictures_of_a_batch_are_shared_out(link):
    four = workload("flux", SMALL, pictures=4)
    chosen = advice(four, machine(2, link=link))
    assert degrees(four, machine(2, link=link)) == {"batch": 2}
    assert 1.85 < chosen.speedup < 2 and "holds this run back" not in chosen.reason
    assert degrees(replace(four, prompts=2), machine(8, link=link)) == {"cfg": 2, "batch": 4}
    # A card that is three times as fast takes three of the pictures.
    slower = Speed(*(x / 3 for x in astuple(RTX_4090)[:5]), RTX_4090.kernel, RTX_4090.launch)
    pair = Machine((Device("cuda:0", RTX_4090), Device("cuda:1", slower)), link)
    assert list(map(len, split_pictures(advice(four, pair).option.plan, 4))) == [3, 1]


def test_a_slow_link_is_named_with_what_an_approximate_plan_would_gain():
    job, hardware = workload("flux", IMAGE), machine(2, link=SLOW)
    exact, approximate = advice(job, hardware), advice(job, hardware, approximate=True)
    assert "The link between the cards, at 3 GB/s, holds this run back" in exact.reason
    assert exact.if_approximate == approximate.option
    assert f"{approximate.speedup:.2f} times as fast as one worker. To allow it" in exact.reason
    assert "allow_approximate" in exact.reason and "allow_approximate" not in approximate.reason
    assert "link between" not in advice(job, machine(2, link=NVLINK)).reason


def test_a_review_advises_batch_parallel_for_a_batch_and_4bit_on_a_slow_link():
    one, four = workload("flux", SMALL), workload("flux", SMALL, pictures=4)
    ring, slow = Plan(ring=2), machine(2, link=SLOW)
    reason = review(four, ring, slow).reason
    assert "Use Set Batch Parallel" in reason and "bypass the present split's node" in reason
    assert "Batch" not in review(four, ring, slow, allows=lambda plan: plan.batch == 1).reason
    reason = review(one, ring, slow).reason
    assert "compression set to 4bit in Set Sequence Parallel" in reason and "Batch" not in reason
    for plan in (Plan(tp=2), Plan(ring=2, compression="4bit")):
        assert "set to 4bit" not in (review(one, plan, slow).reason or "")
    assert review(one, ring, machine(2, link=NVLINK)).reason is None


def test_a_review_says_when_compression_only_costs_exactness():
    job, plan = workload("flux", IMAGE), Plan(ring=2, compression="4bit")
    assert "gains too little" in review(job, plan, machine(2, link=NVLINK)).reason
    assert "gains too little" not in (review(job, plan, machine(2, link=SLOW)).reason or "")


def test_shares_follow_speed_within_memory():
    job = with_activations(workload("hunyuan", VIDEO), 12e9)
    job = replace(job, weights=WeightBytes(total=1e9, shardable=0, min_resident=1e9))

    def first_share(room):
        cards = (Device("cuda:0", RTX_4090, room), Device("cuda:1", RTX_3060, 20e9))
        shares = advice(job, Machine(cards, NVLINK)).option.plan.shares
        return shares[0] / sum(shares)

    assert first_share(20e9) == pytest.approx(150 / 175, abs=0.03)
    assert 0.7 < first_share(10e9) <= 0.75  # 9 of the 12 GB


def test_a_card_that_is_far_slower_is_left_out_and_a_larger_one_is_preferred():
    pair = Machine((Device("cuda:0", RTX_3060, 40e9), Device("cuda:1", RTX_4090, 40e9)), SLOW)
    assert advice(workload("sdxl", IMAGE, 2), pair).option.machine.names == ("cuda:1",)
    pair = Machine((Device("cuda:0", RTX_4090, 8e9), Device("cuda:1", RTX_4090, 40e9)), SLOW)
    assert advice(workload("flux", SMALL), pair).option.machine.names == ("cuda:1",)


def test_one_card_is_told_what_it_could_gain():
    reason = advice(workload("sdxl", IMAGE, 2), machine(1)).reason
    assert "A second like it, at 12 GB/s, would make it 1." in reason
    assert "by CFG parallel" in reason
    assert "Set Feature Cache" in advice(workload("flux", IMAGE), machine(1)).reason


def test_the_shortfall_is_what_would_fit():
    job = replace(workload("flux", IMAGE), resident_percent=100)
    with pytest.raises(ValueError, match=r"tensor parallel 2, lacks 3\.9\d GB on cuda:0") as error:
        advice(job, machine(2, gigabytes=10))
    assert "bypassing Set Offload, or with 4 such devices" in str(error.value)
    for hardware in (machine(2, gigabytes=14), machine(4, gigabytes=10)):
        assert advice(job, hardware).option.prediction.fits


def test_without_a_link_only_cfg_parallel_is_left():
    assert degrees(workload("wan", VIDEO, 2), machine(4, link=None)) == {"cfg": 2}


RING_KERNEL = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: (
        lambda query, key, *_, **__: 4 * query.numel() * key[2]
    )
}
FLOP_COUNTING = {"display": False, "custom_mapping": RING_KERNEL}
SIZES = {"sdxl-small": (64, 48), "flux-small": (64, 48), "wan-small": (4, 32, 24)}
SIZES |= {"minimax-small": (4, 16, 12), "ltx23-small": (4, 8, 6)}
MORE_SIZES = {
    **dict.fromkeys(["sd15-small", "pixart-sigma-small", "sd35-small", "flux2-small"], (64, 48)),
    **dict.fromkeys(["lumina-small", "zimage-small"], (96, 96)),
    **dict.fromkeys(["hunyuan-small", "wan-i2v-small"], (4, 32, 24)),
    **dict.fromkeys(["qwen-small", "krea2-small", "anima-small"], (1, 64, 48)),
    "chroma-small": (64, 48),
    **dict.fromkeys(["wan-vace-small", "wan-s2v-small", "wan-scail2-small"], (4, 32, 24)),
    "ltxv-small": (4, 8, 6),
}
FAMILY_CASES = [*SIZES.items(), *(pytest.param(*case, marks=full) for case in MORE_SIZES.items())]


FLOP_CARD = Device("cuda:0", Speed(1, 1, 1, 1e30, 1, 0, 0))  # On this card a second is a FLOP.


def run_real_rank(name, size, plan, pictures=1, rate=math.inf):
    """Run the busiest rank's real layers on meta. Return its place, traffic, FLOP and waiting."""
    network, inputs = on_meta(name, size, pictures)
    mesh, flop = busiest_rank(network, plan, size[-2]), FlopCounterMode(**FLOP_COUNTING)
    # Its hooks on all modules would touch each block's result, and so end all overlap there.
    flop.mod_tracker = MagicMock(parents={"Global"})
    sharding_for(network, plan, 0).cut_weights()
    seam = getattr(network, "_forward", network.forward)
    model = SimpleNamespace(network=network, forward=lambda named: seam(**named))
    with (
        pytest.MonkeyPatch.context() as patch,
        as_one_rank(model, plan, mesh, inputs, pictures) as (call, engine),
        guessing_for(network),
    ):
        patch.setattr("comfy.model_management.get_free_memory", lambda *_: (1 << 40, 0))
        if not is_exact(plan):
            call()  # What rests on the last step begins with the second.
        link = ClockedLink(mesh, rate, flop.get_total_flops)
        with flop:
            call()
        counted = steady_traffic(engine.report())
    return mesh.tokens.rank, counted, flop.get_total_flops(), link.waited


def check_counts(name, size, plan, pictures=1):
    index, counted, flop, _ = run_real_rank(name, size, plan, pictures)
    rank = RankCost(workload(name, size, pictures=pictures), plan, index, FLOP_CARD)
    for kind in ("blocking_bytes", "background_bytes"):
        assert getattr(rank.traffic, kind) == pytest.approx(counted[kind], rel=0.1), (plan, kind)
    # The tracer is off by one for a UNet's first halo, and for Lumina's second stack.
    collectives = pytest.approx(counted["blocking_collectives"], abs=1)
    assert rank.traffic.blocking_collectives == collectives, plan
    assert rank.attention_seconds() + rank.other_seconds() == pytest.approx(flop, rel=0.15), plan


@pytest.mark.parametrize(("name", "size"), FAMILY_CASES)
@torch.inference_mode()
def test_the_model_counts_what_the_real_layers_move_and_compute(name, size):
    if not FAMILIES[name].is_in_comfyui():
        pytest.skip(f"this ComfyUI has no {name}")
    plans = [Plan(tp=2), Plan(patch=2, warmup_steps=0), Plan(patch=3, patch_mode="sync")]
    if not FAMILIES[name].is_unet:
        plans += [Plan(ulysses=2, shares=(2, 1)), Plan(ring=3)]
        # The model shares linears out evenly, which is too rough for three heads on two ranks.
        tp = 3 if any(layer.heads == 3 for layer in workload(name, size).work.attention) else 2
        plans += [Plan(ulysses=2, tp=tp, micro_batches=2)]
    for plan in plans:
        check_counts(name, size, plan)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(ring=3, micro_batches=3, compression="4bit"),
        Plan(ulysses=2, ring=2, micro_batches=2),
        Plan(ulysses=2, compression="8bit"),
        Plan(patch=2, patch_mode="sync", compression="4bit"),
        Plan(batch=2, ring=2),
    ],
    ids=describe,
)
@torch.inference_mode()
def test_the_counts_hold_with_codecs_and_a_batch(plan):
    check_counts("flux-small", (64, 48), plan, pictures=3)


SCHEDULES = [Plan(ring=2), Plan(ulysses=2), Plan(ring=2, micro_batches=2)]
SCHEDULES += [Plan(ulysses=2, micro_batches=3), Plan(tp=2, micro_batches=2)]
MORE_SCHEDULES = [Plan(ring=3), Plan(ulysses=2, ring=2), Plan(ring=3, micro_batches=4), Plan(tp=2)]
MORE_SCHEDULES += [Plan(ulysses=2, ring=2, micro_batches=2), Plan(ring=2, tp=2, micro_batches=2)]


@pytest.mark.parametrize(
    "plan", [*SCHEDULES, *(pytest.param(plan, marks=full) for plan in MORE_SCHEDULES)], ids=describe
)
@pytest.mark.parametrize(
    ("name", "size", "transfers"),
    [
        ("flux-small", (256, 256), 0.9),
        pytest.param("flux-small", (256, 256), 0.4, marks=full),
        pytest.param("flux-deep", (96, 96), 0.9, marks=full),
        pytest.param("wan-small", (8, 64, 64), 0.9, marks=full),
        pytest.param("wan-vace-small", (8, 64, 64), 0.6, marks=full),
    ],
)
@torch.inference_mode()
def test_the_model_waits_as_long_as_the_real_schedule(name, size, transfers, plan):
    """`transfers` is the link's time, as a part of the compute's."""
    rank = RankCost(workload(name, size), plan, 0, FLOP_CARD)
    compute = rank.attention_seconds() + rank.other_seconds()
    link = Link(rank.traffic.blocking_bytes / (transfers * compute), 0)
    *_, waited = run_real_rank(name, size, plan, rate=link.rate)
    predicted = waiting_seconds(rank.traffic, link) - rank.hidden_seconds(link)
    assert predicted / compute == pytest.approx(waited / compute, abs=0.01)


@pytest.mark.parametrize("name", CASES)
def test_masks_guides_and_references_are_traced_and_audio_stays_whole(name):
    network, call = TINY[name]()
    from parallel_core.comfyui.trace import work_of

    inputs = call(dict)
    if "av_model" in type(network).__module__:  # Its `forward` parts the pair, outside the seam.
        times = nested.tensors(inputs["timestep"])
        inputs |= {"timestep": times[0], "a_timestep": times[-1]}
    work = work_of(network, ModelPlans(network).with_tokens_split(), inputs)
    assert sum(work.attention.values()) == 2  # Each block has one that is split.
    assert work.side_attentions == 2 * ("a_timestep" in inputs)


def test_a_loaded_plan_stays_until_a_change_gains_more_than_it_costs():
    hardware, job = machine(2, link=SLOW), workload("flux", SMALL)

    def options_for(*both):
        return all_options(*both, lambda _: True)

    (last,) = (
        o for o in options_for(job, hardware) if o.plan == Plan(ulysses=2, patch_mode="sync")
    )
    kept = choose(replace(job, steps=4), hardware, options_for, last)
    assert kept.option.plan == last.plan
    assert "Changing to one worker would cost more" in kept.reason
    assert choose(replace(job, steps=1000), hardware, options_for, last).option.plan.world_size == 1


def test_a_job_that_must_share_another_models_workers_is_not_said_to_fit_no_card():
    def only_splits(*both):
        return all_options(*both, lambda plan: plan.world_size == 2)

    chosen = choose(workload("flux", SMALL), machine(2), only_splits)
    assert "times as fast as one worker" in chosen.reason and chosen.speedup


def test_a_figure_for_gloo_is_kept_but_not_taken_for_shared_memorys(tmp_path, monkeypatch):
    """The keys are those that the first release wrote, in which CPU workers had only gloo."""
    speed = Speed(*[1e9] * 7)

    def entry(count, link):
        names = [*["cpu CPU"] * count, f"{torch.get_num_threads()} threads", "torch.float32"]
        key = ", ".join([platform.node(), *names, "any transport", torch.__version__, "method 1"])
        return {key: {"speeds": [vars(speed)] * count, "link": link, "alone": None, "inner": None}}

    stored = entry(1, None) | entry(2, {"rate": 7e8, "latency": 1e-3})
    (file := tmp_path / "measured.json").write_text(json.dumps(stored))
    profiler = HardwareProfiler(None, Session(StandaloneHost()), file)
    faster = Machine((Device("cpu", speed),) * 2, Link(3e9, 1e-4))
    monkeypatch.setattr(profiler, "measure", lambda devices, _: {2: faster}[len(devices)])
    assert profiler.machine(["cpu"], torch.float32).devices[0].speed == speed
    assert profiler.machine(["cpu", "cpu"], torch.float32).link == faster.link
    kept = json.loads(file.read_text())
    assert len(kept) == 3 and {key: kept[key] for key in stored} == stored


def test_a_rate_serves_only_the_transport_that_it_was_measured_over(tmp_path, monkeypatch):
    nccl, cards = transport_named("NCCL"), ["cuda:0", "cuda:1"]
    rates, measured = {"NCCL": 9e9, "shared memory": 5e9, "gloo": 1e9}, []
    for module in ("worker_group", "measurements"):
        path = f"parallel_core.runtime.host.{module}.transports_for"
        monkeypatch.setattr(path, lambda _: [nccl, SHARED_MEMORY, GLOO])
    for module in ("profiler", "measurements"):
        monkeypatch.setattr(f"parallel_core.runtime.host.{module}.name_of", lambda _: "a card")

    def start_host():
        profiler = HardwareProfiler(None, session := Session(StandaloneHost()), tmp_path / "file")

        def measure(devices, _):
            measured.append(name := profiler.transport_for(devices).name)
            return machine(2, link=Link(rates[name], 1e-5))

        monkeypatch.setattr(profiler, "measure", measure)
        monkeypatch.setattr(profiler, "free_bytes", lambda devices: dict.fromkeys(devices, 1e9))
        return profiler, session.worker_group

    for _ in range(2):  # After a restart each figure is found again.
        profiler, worker_group = start_host()
        for transport in (nccl, SHARED_MEMORY, GLOO):
            found = profiler.machine(cards, torch.float16)
            assert (found.link.rate, found.has_nccl) == (rates[transport.name], transport == nccl)
            worker_group.give_up(transport, cards)
    assert measured == list(rates)
