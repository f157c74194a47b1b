"""What the status tells of one run."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

from ...comm.group import Traffic
from ...plan import DEGREES, describe, is_exact, layout_of, split_pictures, token_ratios, tp_ratios
from ...planning.advice import Advice
from ...planning.cost import waiting_seconds
from ...planning.machine import Link
from ..job import Job
from ..payloads import CallResult
from .approximations import Approximations
from .comparison_subject import Subject
from .run_progress import Progress
from .status_keys import (
    NO_PLAN,
    STOCK_COMFYUI,
    Outcome,
    RankShare,
    RunStatus,
    RunSummary,
    StepStatus,
)
from .warning_list import WarningList

OriginKind = Literal["sampler", "preparation", "calls", "mistake"]

_STEPS_KEPT = 1000


class Origin(NamedTuple):
    """What has begun a record.

    Attributes:
        kind: A stock sampler; a node that prepares to sample by itself; one that just calls the
            model; or an error that has come before any of these.
    """

    kind: OriginKind
    prompt_id: str | None = None
    node_id: str | None = None


@dataclass
class PlanRecord:
    """The part of a run's record that starts afresh whenever the run takes a plan."""

    name: str = NO_PLAN
    is_exact: bool = True
    degrees: dict[str, int] = field(default_factory=lambda: dict.fromkeys(DEGREES, 1))
    split: list[RankShare] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    working: frozenset[int] = frozenset()  # These index the devices that have had a call.
    reason: str | None = None
    predicted_speedup: float | None = None
    measured_speedup: float | None = None
    subject: Subject | None = None  # The run's first call under this plan sets it.
    is_streamed: bool = False  # The planner expects this plan to offload weights.
    link: Link | None = None
    exposed: float = 1.0  # The planner expects no compute to hide this part of the transfers.
    verified: bool | None = None
    proof: str | None = None
    waiting_is: Literal["measured", "estimated"] = "measured"
    fast_path: bool = False
    eager_because: str | None = None
    is_given_up: bool = False
    calls: int = 0
    unsplit_calls: int = 0


class RunRecord:
    """One sampler invocation, whatever plans it passes through.

    The thread that executes prompts writes it. Any thread may read it, without a lock.
    """

    def __init__(self, number: int, model: str, origin: Origin) -> None:
        self.id, self.model, self.origin = number, model, origin
        self.outcome: Outcome = "running"
        self.error: str | None = None
        self.plan = PlanRecord()
        self.progress = Progress()
        self.started, self._clock = time.time(), time.perf_counter()
        self._warnings, self._approximations = WarningList(), Approximations()
        self._seconds: float | None = None
        self._steps: deque[StepStatus] = deque(maxlen=_STEPS_KEPT)
        self._was_exact = True  # This is about the plans that have given the sampler a result.

    @property
    def is_running(self) -> bool:
        return self.outcome == "running"

    @property
    def cached_steps(self) -> set[int]:
        """The steps, counted from 0, in which Distri's cache has answered any call."""
        return {step - 1 for step in self._approximations.skipped}

    @property
    def shortened_steps(self) -> set[int]:
        """Those, and the steps in which another node has kept the model from being called."""
        return self.cached_steps | {step - 1 for step in self.progress.skipped_elsewhere}

    def take_plan(self, job: Job, advice: Advice | None, pictures: int) -> None:
        self.model = Path(job.source.path).name
        plan = PlanRecord(
            name=describe(job.plan),
            is_exact=is_exact(job.plan),
            degrees={name: getattr(job.plan, name) for name in DEGREES},
            split=[_share_of(job, rank, pictures) for rank in range(len(job.devices))],
            devices=list(job.devices),
        )
        if advice:
            plan.reason, plan.predicted_speedup = advice.reason, advice.speedup
            plan.link = advice.option.machine.link_for(job.plan)
            plan.exposed = advice.option.prediction.exposed_fraction
            plan.is_streamed = advice.option.is_streamed
        self._take(plan)

    def leave_to_comfyui(self, model: str, reason: str, device: str) -> None:
        self.model = model
        self._take(PlanRecord(name=STOCK_COMFYUI, reason=reason, devices=[device]))

    def give_up_plan(self) -> None:
        self._warnings.give_up_plan(self.plan.name)
        self.plan.is_given_up = True

    def note_warning(self, text: str) -> bool:
        """Return whether the run has not had this warning yet."""
        has_plan = self.plan.name != NO_PLAN and not self.plan.is_given_up
        return self._warnings.add(text, is_of_plan=has_plan)

    def note_proof(self, is_verified: bool, text: str) -> None:
        """A plan counts as verified only while it is so for every kind of call in the run."""
        if self.plan.verified is not False:
            self.plan.verified, self.plan.proof = is_verified, text

    def note_call(self, step: int, by_rank: Mapping[int, CallResult], backend: str) -> None:
        """Add one call to its step, from the results of the ranks that ran it."""
        plan, results = self.plan, by_rank.values()
        stats = [result["stats"] for result in results]
        # The rank that waits least is the slowest, so what it waits for is the link.
        waiting = min(result["waited"] for result in results)
        if backend == "nccl" and plan.link:
            # Under NCCL only the GPU waits, inside a graph, so the time follows from the bytes.
            waiting = max(waiting_seconds(Traffic(**own["traffic"]), plan.link) for own in stats)
            waiting *= plan.exposed
            plan.waiting_is = "estimated"
        is_skipped = all(own["skipped"] for own in stats)
        self.progress.note_call(is_skipped)
        plan.working |= frozenset(by_rank)
        if not any(result["rejection"] for result in results):
            plan.calls += 1
            plan.unsplit_calls += all(own["unsplit"] for own in stats)
            self._was_exact &= plan.is_exact
            self._approximations.add(self.progress.step, stats)
        entry, seconds = self._entry_for(step), max(result["seconds"] for result in results)
        entry["seconds"] += seconds
        entry["waiting"] += min(waiting, seconds)
        entry["skipped"] &= is_skipped
        plan.eager_because = stats[0]["eager_because"]
        plan.fast_path = plan.eager_because is None

    def note_step_in_comfyui(self, step: int, seconds: float) -> None:
        entry = self._entry_for(step)
        entry["seconds"] += seconds
        entry["skipped"] = False
        self.plan.working = frozenset({0})

    def resume(self) -> None:
        self.outcome, self.error, self._seconds = "running", None, None

    def end(self, outcome: Outcome, error: str | None = None) -> None:
        """A later call only corrects the outcome."""
        if self.is_running:
            self._seconds = time.perf_counter() - self._clock
            if outcome == "finished" and self.origin.kind == "sampler":
                self.progress.finish()
        self.error, self.outcome = error, outcome

    def summary(self) -> RunSummary:
        plan, outcome, progress = self.plan, self.outcome, self.progress
        warnings = self._warnings.listed(plan.name)
        return RunSummary(
            id=self.id,
            prompt_id=self.origin.prompt_id,
            outcome=outcome,
            running=outcome == "running",
            error=self.error,
            started=self.started,
            seconds=self._seconds or time.perf_counter() - self._clock,
            seconds_per_step=progress.seconds_per_step,
            step=progress.step,
            total_steps=progress.total,
            model=self.model,
            plan=plan.name,
            degrees=plan.degrees,
            devices=plan.devices,
            working_cards=len(self._working(plan)),
            unsplit_fraction=plan.unsplit_calls / max(plan.calls, 1),
            exact=plan.is_exact and self._was_exact,
            approximations=self._approximations.sentences(progress.step),
            skipped_elsewhere=len(progress.skipped_elsewhere),
            verified=plan.verified,
            proof=plan.proof,
            reason=plan.reason,
            warning=" ".join(warnings) or None,
            warnings=warnings,
            predicted_speedup=plan.predicted_speedup,
            measured_speedup=plan.measured_speedup,
            waiting_is=plan.waiting_is,
            fast_path=plan.fast_path,
            eager_because=plan.eager_because,
        )

    def snapshot(self) -> RunStatus:
        steps = [step.copy() for step in self._steps.copy()]
        plan = self.plan
        working = self._working(plan)
        split = [share | {"idle": share["rank"] not in working} for share in plan.split]
        return RunStatus(**self.summary(), split=split, steps=steps)

    def _take(self, plan: PlanRecord) -> None:
        if (plan.name, plan.devices) == (self.plan.name, self.plan.devices):
            plan.working = self.plan.working
            plan.calls, plan.unsplit_calls = self.plan.calls, self.plan.unsplit_calls
        else:
            self.progress.forget_times()
        self.plan = plan

    def _working(self, plan: PlanRecord) -> frozenset[int]:
        """Until the first call, all cards that the plan gives a picture count."""
        if plan.working or not self.is_running:
            return plan.working
        idle = {share["rank"] for share in plan.split if share["idle"]}
        return frozenset(range(len(plan.devices))) - idle

    def _entry_for(self, step: int) -> StepStatus:
        if not self._steps or self._steps[-1]["step"] != step:
            self._steps.append(StepStatus(step=step, seconds=0.0, waiting=0.0, skipped=True))
        return self._steps[-1]


def _share_of(job: Job, rank: int, pictures: int) -> RankShare:
    def span(ratios: Sequence[float], index: int) -> list[float]:
        edges = [edge / sum(ratios) for edge in accumulate(ratios, initial=0)]
        return edges[index : index + 2]

    position = layout_of(job.plan).position(rank)
    parts = [len(own) for own in split_pictures(job.plan, pictures)]
    return RankShare(
        rank=rank,
        device=job.devices[rank],
        half=position.cfg,
        tokens=span(token_ratios(job.plan), position.tokens),
        weights=span(tp_ratios(job.plan), position.tp),
        pictures=span(parts, position.batch),
        idle=not parts[position.batch],
    )
