"""Runs each split on real workers, and compares it with one device. For `doctor --verify`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from ..comfyui.source import Source
from ..env import wants_eager
from ..plan import Plan, describe, is_exact, split
from ..runtime.host.pool import WorkerError
from ..runtime.host.worker_group import LINK_TEST_SECONDS, WorkerGroup
from ..runtime.job import Job
from ..selftest.calls import BATCH

_TOLERANCE = 1e-4  # in fp32, relative to the size of the result
_ROUNDING_FACTOR = 1.5  # in 16 bits, on the distance from fp32 that one device has


@dataclass(frozen=True)
class Verdict:
    subject: str
    passed: bool
    figures: str


def verify(
    worker_group: WorkerGroup, devices: Sequence[str], narrow: torch.dtype
) -> Iterator[Verdict]:
    """Each split in fp32 and in the 16-bit dtype `narrow`. A failure does not stop the others."""
    count, dtypes = len(devices), (torch.float32, narrow)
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
                if (
                    worker_group.pool
                    and worker_group.pool.transport.backend == "nccl"
                    and plan.cfg == 1
                ):
                    # It has passed its link test, and the next check shows if another one works.
                    worker_group.give_up(worker_group.pool.transport, tuple(devices))
                worker_group.close()
                yield Verdict(subject, False, str(error))
                continue
            # A stale mode is approximate, so all that it must equal is its own eager result.
            expected = exact if is_exact(plan) else None
            yield judge(
                subject, found, expected, allowed, devices[0] != "cpu" and not wants_eager()
            )


def judge(
    subject: str, found: dict[str, Any], expected: Tensor | None, allowed: float, must_replay: bool
) -> Verdict:
    errors, report = {}, found["report"]
    if expected is not None:
        errors["eager"] = _distance(found["eager"], expected)
    label = "replayed" if report["replayed"] else "again"
    errors[label] = _distance(
        found["with graphs"], found["eager"] if expected is None else expected
    )
    figures = ", ".join(f"{way} {error:.1e}" for way, error in errors.items())
    figures += f" (limit {allowed:.1e})"
    lacks_replay = must_replay and not report["replayed"]
    if lacks_replay:
        figures += f"; not replayed, because {report['eager_because']}"
    is_close = all(error <= allowed for error in errors.values())  # which NaN is not
    return Verdict(subject, is_close and not lacks_replay, figures)


def _run(
    worker_group: WorkerGroup, name: str, plan: Plan, devices: Sequence[str], dtype: torch.dtype
) -> dict[str, Any]:
    """As a run does it, the halves of CFG parallel are joined here."""
    job = Job(None, Source("", ""), None, {}, plan, tuple(devices[: plan.world_size]))
    if worker_group.pool:
        worker_group.pool.collect()  # the answers to an early start
    pool, size = worker_group.arrange(job), job.team.world_size
    for half, samples in enumerate(split(BATCH, plan.cfg)):
        arguments = {"name": name, "plan": asdict(job.team), "dtype": dtype, "samples": samples}
        pool.send(range(half * size, (half + 1) * size), "self_test", **arguments)
    answers = pool.collect(at_most=LINK_TEST_SECONDS)
    halves = [answers[half * size] for half in range(plan.cfg)]
    joined = {way: torch.cat([half[way] for half in halves], 1) for way in ("eager", "with graphs")}
    reports = (answer["report"] for answer in answers.values())
    return joined | {"report": min(reports, key=lambda report: report["replayed"])}


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm())
