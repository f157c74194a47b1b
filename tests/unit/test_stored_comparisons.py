"""The file of comparisons, and the text of Copy report, from figures that the tests make up."""

import getpass
import json
import platform
from dataclasses import replace
from types import SimpleNamespace

import pytest

from parallel_core import Plan
from parallel_core.comm.transport import SHARED_MEMORY
from parallel_core.hardware import gpus, nvml
from parallel_core.hardware.devices import RemoteDevice
from parallel_core.planning.machine import Link
from parallel_core.runtime.host.comparison_subject import Subject, WorkFacts
from parallel_core.runtime.host.interface import StandaloneHost
from parallel_core.runtime.host.run_record import Origin, PlanRecord
from parallel_core.runtime.host.session import Session
from parallel_core.runtime.host.stored_comparisons import StoredComparisons

WORK = WorkFacts("a key", "Flux", ("GGUF Q4_K",), "bfloat16", (1, 16, 128, 96), 1, 2, False)
ULYSSES, CPUS = Plan(ulysses=2), ("cpu", "cpu")
GB = 2**30
VERSIONS = {"Distri": "0.1.0 (abc)", "ComfyUI": "0.30.0"}


@pytest.fixture
def session():
    return Session(StandaloneHost())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "comparisons.json"


@pytest.fixture
def stored(path, session):
    return StoredComparisons(path, session, "code", VERSIONS)


def run_of(session, plan=ULYSSES, devices=CPUS, work=WORK, **fields):
    run = session.status.history.add_run("a model", Origin("sampler", None, None))
    run.plan = PlanRecord(name="Ulysses 2", subject=Subject(work, plan, devices), **fields)
    return run


def result_of(seconds=0.6, stock=1.02, **fields):
    return {
        "plan": "Ulysses 2",
        "steps": 3,
        "seconds_per_step": {"plan": seconds, "stock": stock},
        "gain": stock and stock / seconds,
        "stock_is": "resident" if stock else "too large",
        "peak_memory": [],
        "difference": stock and 2.5e-6,
        "notes": [],
    } | fields


def remote(name, product="CPU"):
    device = RemoteDevice(name)
    device.name, device.total = product, 12 * GB
    device.peer = SimpleNamespace(nccl=None, address="127.0.0.1")
    return device


def test_a_gain_goes_to_the_runs_of_that_work_and_plan_and_outlasts_a_restart(
    stored, session, path
):
    others = [
        run_of(session, Plan(tp=2)),
        run_of(session, replace(ULYSSES, shares=(2, 1))),
        run_of(session, work=replace(WORK, key="another size")),
        run_of(session, devices=("cpu", remote("far/cpu"))),
        run_of(session, is_streamed=True),
    ]
    # Auto writes the same plan with other values in fields that have no effect on it.
    alike = run_of(session, replace(ULYSSES, patch_mode="sync", shares=(1, 1)))
    stored.keep(run_of(session), result_of())
    expected = [*[None] * len(others), 1.02 / 0.6, 1.02 / 0.6]
    assert [run.plan.measured_speedup for run in session.status.history.runs] == expected
    restarted = StoredComparisons(path, session, "code", VERSIONS)
    assert [restarted.gain_of(run.plan) for run in (*others, alike)] == expected[:-1]


def test_other_code_another_transport_or_another_machine_voids_a_figure(
    stored, session, path, monkeypatch
):
    split, replicas = run_of(session), run_of(session, Plan(cfg=2))
    for run in (split, replicas):
        stored.keep(run, result_of())
    assert len(stored.measured(WORK, CPUS)) == 2
    assert StoredComparisons(path, session, "updated code", VERSIONS).measured(WORK, CPUS) == []
    session.worker_group.give_up(SHARED_MEMORY, CPUS)
    assert [own.plan for own in stored.measured(WORK, CPUS)] == [Plan(cfg=2)]
    monkeypatch.setattr(platform, "node", lambda: "one that shares the folder")
    assert stored.measured(WORK, CPUS) == []


def test_the_last_comparison_of_a_plan_counts_and_the_file_is_bounded(stored, session):
    for seconds in (2.0, 0.5):
        stored.keep(run_of(session), result_of(seconds))
    assert [own.seconds for own in stored.measured(WORK, CPUS)] == [0.5]
    for count in range(2, 17):
        stored.keep(run_of(session, replace(ULYSSES, micro_batches=count)), result_of())
    assert [own.plan.micro_batches for own in stored.measured(WORK, CPUS)] == [*range(5, 17)]


@pytest.mark.parametrize(
    "damage",
    [
        {"seconds": 0},
        {"stock_seconds": "1"},
        {"stock_seconds": float("nan")},
        {"plan": {"ulysses": 3}},
        {"plan": {"unknown": 1}},
        {"devices": None},
    ],
    ids=str,
)
def test_a_damaged_entry_is_ignored_and_then_replaced(stored, session, path, caplog, damage):
    stored.keep(run_of(session), result_of())
    ((key, (entry,)),) = json.loads(path.read_text()).items()
    path.write_text(json.dumps({key: [entry | damage]}))
    assert stored.measured(WORK, CPUS) == []
    assert "is damaged, so Auto goes by its predictions" in caplog.text
    stored.keep(run_of(session), result_of())
    assert json.loads(path.read_text()) == {key: [entry]}


def test_the_report_has_the_cards_the_link_the_versions_and_the_figures(
    stored, session, monkeypatch
):
    cards = [nvml.Gpu(f"RTX {n}", 24 * GB, 8, 9, f"GPU-{n}abcdef") for n in (4090, 3090)]
    monkeypatch.setattr(gpus, "local_gpus", lambda: cards)
    monkeypatch.setattr(nvml, "pcie_link", {cards[0].uuid: (4, 16), cards[1].uuid: None}.get)
    monkeypatch.setattr(session.worker_group, "usable_transports", lambda _: [SHARED_MEMORY])
    peaks = [
        {"device": "cuda:0", "name": "RTX 4090", "plan": 9 * GB, "stock": 14.5 * GB},
        {"device": "cuda:1", "name": "RTX 3090", "plan": 8 * GB, "stock": None},
    ]
    facts = {"link": Link(6.1e9, 40e-6), "predicted_speedup": 1.81, "fast_path": True}
    run = run_of(session, devices=("cuda:0", "cuda:1"), **facts)
    lines = stored.keep(run, result_of(peak_memory=peaks)).splitlines()
    assert lines[4].startswith("Versions:   Distri 0.1.0 (abc), ComfyUI 0.30.0, torch 2.")
    assert ", CUDA " in lines[4] and ", NCCL " in lines[4]
    assert platform.system() in lines[5] and f"Python {platform.python_version()}" in lines[5]
    assert lines[1:4] + lines[6:] == [
        "Card 1:     RTX 4090, 24 GB, PCIe 4 x16; peak 9 GB with Distri, 14.5 GB in stock ComfyUI",
        "Card 2:     RTX 3090, 24 GB; peak 8 GB with Distri",
        "Link:       shared memory, 6.1 GB/s, 40 us for a collective",
        "Model:      Flux, weights in GGUF Q4_K, computing in bfloat16",
        "Work:       latent 1 x 16 x 128 x 96, 1 prompt, 2 ControlNets",
        "Plan:       Ulysses 2, exact, with CUDA graphs",
        "Distri:     600 ms a step, over 3 steps",
        "One card:   1.02 s a step",
        "Measured:   1.70 times as fast as stock ComfyUI on one card",
        "Predicted:  1.81 times as fast as one worker",
        "Difference: 2.5e-06 (relative, of the latents)",
    ]


def test_a_model_that_fits_no_card_has_a_time_and_no_gain(stored, session):
    run = run_of(session)
    report = stored.keep(run, result_of(stock=None))
    assert "One card:   does not fit" in report
    assert not any(word in report for word in ("Measured", "Difference", "None"))
    (own,) = stored.measured(WORK, CPUS)
    assert (own.seconds, own.gain, run.plan.measured_speedup) == (0.6, None, None)


def test_neither_the_report_nor_the_file_names_a_user_a_machine_or_a_path(
    stored, session, path, monkeypatch
):
    monkeypatch.setattr(getpass, "getuser", lambda: "secret_user")
    monkeypatch.setattr(platform, "node", lambda: "secret_host")
    monkeypatch.setattr(platform, "release", lambda: "6.1 built by secret_user on secret_host")
    planted = r"'Secret Title' cannot open C:\Users\secret\secret.safetensors"
    far = remote("secret-laptop/cuda:0", "RTX 3060")
    run = run_of(
        session, devices=("cpu", far), reason=planted, eager_because=planted, proof=planted
    )
    run.model, run.error = "secret.safetensors", planted
    run.note_warning(planted)
    peaks = [{"device": str(far), "name": planted, "plan": 8 * GB, "stock": None}]
    report = stored.keep(run, result_of(plan=planted, notes=[planted], peak_memory=peaks))
    assert "Card 1:     RTX 3060, 12 GB, in another machine; peak 8 GB with Distri" in report
    assert "secret" not in report.lower() + path.read_text().lower()
    assert stored.gain_of(run.plan) == 1.02 / 0.6
