"""`comparisons.json`, which keeps the figures of comparisons with one card across restarts.

The file is one JSON object. A key is a digest of the work, the machine and the code. Its value is
a list with the last comparison of each plan: the fields of a `MeasuredPlan`, and the `transport`.
Each device is a digest too, so the file names no machine, model file or prompt.
"""

import math
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ...env import memory_limit, wants_eager
from ...hardware import nvml
from ...hardware.devices import is_cpu
from ...hardware.selection import name_of
from ...plan import Plan, splits_image
from ...planning.measured_plan import MeasuredPlan
from .comparison_report import report_of
from .comparison_subject import Subject, WorkFacts
from .json_file import JsonFile, digest
from .run_record import PlanRecord, RunRecord
from .session import Session

_PLANS_KEPT = 12  # One work keeps so many, and the oldest goes first.

# This has a `MeasuredPlan` whose devices are digests, and the name of its transport.
_Entry = tuple[MeasuredPlan, str | None]


class StoredComparisons:
    """Reads and writes the file. It lives in the host, as long as the process."""

    def __init__(
        self, path: Path, session: Session, code: object, versions: Mapping[str, str]
    ) -> None:
        """`code` changes with ComfyUI's and this pack's. `versions` names both in a report."""
        self._file = JsonFile(path, "the comparisons", "Auto goes by its predictions")
        self._session, self._code, self._versions = session, code, versions

    def measured(self, work: WorkFacts, devices: Sequence[str]) -> list[MeasuredPlan]:
        """List what has been measured of `work` on any of `devices`, over their transport."""
        known, found = {_digest_of(device): device for device in devices}, []
        for stored, transport in self._entries(self._key(work, devices)):
            if known.keys() >= {*stored.devices}:
                own = replace(stored, devices=tuple(known[card] for card in stored.devices))
                if transport == self._transport(own.plan, own.devices):
                    found.append(own)
        return found

    def gain_of(self, plan: PlanRecord) -> float | None:
        """Return the measured gain of a run's plan, on its work and its devices."""
        if (subject := plan.subject) is None:
            return None
        for own in self.measured(subject.work, subject.devices):
            if own.is_of(subject.plan, subject.devices, plan.is_streamed):
                return own.gain
        return None

    def keep(self, run: RunRecord, result: Mapping[str, Any]) -> str:
        """Store the `result` of a finished comparison of `run`, and return its report."""
        transport = None
        if subject := run.plan.subject:
            transport = self._transport(subject.plan, subject.devices)
            self._put(subject, run.plan.is_streamed, transport, result)
            for other in self._session.status.history.runs:
                if other.plan.subject and other.plan.subject.work == subject.work:
                    other.plan.measured_speedup = self.gain_of(other.plan)
        run.plan.measured_speedup = result["gain"]
        return report_of(run.plan, result, transport, self._versions)

    def _put(
        self, subject: Subject, is_streamed: bool, transport: str | None, result: Mapping[str, Any]
    ) -> None:
        """A new comparison replaces the last, so that the user can repeat a disturbed one."""
        seconds, digests = result["seconds_per_step"], tuple(map(_digest_of, subject.devices))
        streams = is_streamed, result["stock_is"] == "streamed"
        new = MeasuredPlan(subject.plan, digests, seconds["plan"], seconds["stock"], *streams)
        key = self._key(subject.work, subject.devices)
        others = [
            (old, over)
            for old, over in self._entries(key)
            if not (over == transport and old.is_of(new.plan, digests, is_streamed))
        ]
        kept = [*others, (new, transport)][-_PLANS_KEPT:]
        self._file.put(key, [_plain(*entry) for entry in kept], is_lasting=True)

    def _entries(self, key: str) -> list[_Entry]:
        entries = _parsed(self._file.entries().get(key, []))
        if entries is None:
            self._file.warn_of_damage()
        return entries or []

    def _key(self, work: WorkFacts, devices: Sequence[str]) -> str:
        speed = torch.get_num_threads() if is_cpu(devices[0]) else nvml.driver_cuda_version()
        return digest(work.key, self._code, platform.node(), speed, wants_eager(), memory_limit())

    def _transport(self, plan: Plan, devices: Sequence[str]) -> str | None:
        """Replicas send each other nothing, so only a split of the image depends on the link."""
        if not splits_image(plan):
            return None
        usable = self._session.worker_group.usable_transports(devices)
        return usable[0].name if usable else None


def _digest_of(device: str) -> str:
    return digest(str(device), name_of(device))[:12]


def _plain(measured: MeasuredPlan, transport: str | None) -> dict[str, object]:
    defaults = asdict(Plan())
    plan = {name: value for name, value in asdict(measured.plan).items() if value != defaults[name]}
    return vars(measured) | {"plan": plan, "transport": transport}


def _parsed(stored: Any) -> list[_Entry] | None:
    """Return None unless each entry has a plan, a device for each rank, and finite times."""
    entries = []
    try:
        for entry in stored:
            fields: dict[str, Any] = {**entry}
            transport, plan = fields.pop("transport"), Plan(**fields["plan"])
            devices = tuple(map(str, fields["devices"]))
            fields.update(plan=plan, devices=devices)
            own = MeasuredPlan(**fields)
            times = [own.seconds] if own.stock_seconds is None else [own.seconds, own.stock_seconds]
            if len(devices) != plan.world_size or not all(1e-9 < t < math.inf for t in times):
                return None
            entries.append((own, transport))
    except (KeyError, TypeError, ValueError):
        return None
    return entries
