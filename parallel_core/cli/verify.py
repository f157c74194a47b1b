"""Runs each split on real workers, and compares it with one device. For `doctor --verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from ..env import wants_eager
from ..plan import Plan, describe, is_exact, layout_of, replica_plan, split
from ..runtime.host.pool import WorkerError
from ..runtime.host.worker_group import LINK_TEST_SECONDS, WorkerGroup
from ..runtime.protocol import Requests, request
from ..selftest.calls import BATCH, SelfTestResult

_TOLERANCE = 1e-4  # This holds in fp32, relative to the size of the result.
_ROUNDING_FACTOR = 1.5  # In 16 bits a split may be this much further from fp32 than one device.


@dataclass(frozen=True)
class Verdict:
    subject: str
    passed: bool
    figures: str


def verify(
    worker_group: WorkerGroup, devices: Sequence[str], half_dtype: torch.dtype
) -> Iterator[Verdict]:
    """Check each split in fp32 and in the 16-bit dtype `half_dtype`, and go on after a failure."""
    count, dtypes = len(devices), (torch.float32, half_dtype)
    plans = [
        ("transformer", Plan(cfg=2)),
        ("transformer", Plan(ulysses=count)),
        ("transformer", Plan(ring=count)),
        ("UNet", Plan(patch=count, patch_mode="sync")),
        ("UNet", Plan(patch=count, patch_mode="displaced", warmup_steps=0)),
        ("transformer", Plan(tp=count)),
    ]
    worker_group.start_early(tuple(devices))
    whole = {
        (name, dtype): _run(worker_group, name, Plan(), devices, dtype)["eager"]
        for name in dict(plans)
        for dtype in dtypes
    }
    for name, plan in plans:
        for dtype in dtypes:
            subject = f"{describe(plan)}, {str(dtype).removeprefix('torch.')}"
            exact = whole[name, torch.float32]
            allowed = max(_TOLERANCE, _ROUNDING_FACTOR * _distance(whole[name, dtype], exact))
            try:
                found = _run(worker_group, name, plan, devices, dtype)
            except (WorkerError, ValueError, torch.cuda.OutOfMemoryError) as error:
                pool = worker_group.pool
                if pool and pool.transport.backend == "nccl" and plan.cfg == 1:
                    # NCCL has passed its link test, so the next check shows if another one works.
                    worker_group.give_up(pool.transport, devices)
                worker_group.close()
                yield Verdict(subject, False, str(error))
                continue
            # A stale mode is approximate, so all that it must equal is its own eager result.
            expected = exact if is_exact(plan) else None
            yield judge(
                subject, found, expected, allowed, devices[0] != "cpu" and not wants_eager()
            )


def judge(
    subject: str, found: SelfTestResult, expected: Tensor | None, allowed: float, must_replay: bool
) -> Verdict:
    errors, report = {}, found["report"]
    if expected is not None:
        errors["eager"] = _distance(found["eager"], expected)
    label = "replayed" if report["replayed"] else "again"
    errors[label] = _distance(
        found["with_graphs"], found["eager"] if expected is None else expected
    )
    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    figures += f" (limit {allowed:.1e})"
    lacks_replay = must_replay and not report["replayed"]
    if lacks_replay:
        figures += f"; not replayed, because {report['eager_because']}"
    is_close = all(error <= allowed for error in errors.values())  # A NaN fails this too.
    return Verdict(subject, is_close and not lacks_replay, figures)


def _run(
    worker_group: WorkerGroup, name: str, plan: Plan, devices: Sequence[str], dtype: torch.dtype
) -> SelfTestResult:
    """Run one split. The outputs of the replicas are joined here, as the host does in a run."""
    if worker_group.pool:
        worker_group.pool.collect()  # An early start may still be unanswered.
    pool = worker_group.ensure_groups(plan, tuple(devices[: plan.world_size]))
    layout, fields, tests = layout_of(plan), asdict(replica_plan(plan)), {}
    for replica, samples in enumerate(split(BATCH, layout.replicas)):
        test = request(Requests.self_test, name=name, plan=fields, dtype=dtype, samples=samples)
        tests.update(dict.fromkeys(layout.replica_ranks(replica), test))
    results = pool.ask(tests, timeout=LINK_TEST_SECONDS)
    parts = [results[layout.replica_ranks(replica)[0]] for replica in range(layout.replicas)]
    reports = (result["report"] for result in results.values())
    return SelfTestResult(
        eager=torch.cat([part["eager"] for part in parts], 1),
        with_graphs=torch.cat([part["with_graphs"] for part in parts], 1),
        report=min(reports, key=lambda report: report["replayed"]),
    )


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
