"""The account of a finished run, from the workers' reports."""

import logging
from collections import Counter

from ...plan import compression_of, describe, layout_of
from ..job import Job
from ..payloads import RunReport

_NO_PROMPT, _NO_PICTURE = "no two prompts could run side by side", "the batch had no part for them"

log = logging.getLogger("distri")


def log_run(job: Job, reports: list[RunReport]) -> None:
    first = reports[0]
    if "exact" not in first:  # The run made no call.
        return
    path = f"{first['replayed']} replayed as CUDA graphs"
    if first["eager_because"]:
        path = f"eager, because {first['eager_because']}"
    idle = _idle_workers(job, reports)
    log.info(
        "Distri: %s on %s: %d %s and %d stale calls%s; %s%s",
        describe(job.plan),
        ", ".join(job.devices),
        first["exact"],
        "exact" if compression_of(job.plan) == "none" else "compressed",
        first["stale"],
        f", and {first['unsplit']} unsplit" if first["unsplit"] else "",
        path,
        "".join(f"; {count} of the workers idled, as {cause}" for cause, count in idle.items()),
    )
    if job.plan.compile and not first["compiled"]:
        log.warning(
            "Distri: TorchCompileModel had no effect. Blocks run uncompiled beside another node's "
            "patch, under offload, or if the compiler fails"
        )
    if first["cache"]:
        log.info("Distri: %s", first["cache"])


def _idle_workers(job: Job, reports: list[RunReport]) -> Counter[str]:
    """Count the workers that have had no call, by the cause."""
    layout = layout_of(job.plan)
    calls = [any(map(report.get, ("exact", "stale", "unsplit"))) for report in reports]
    parts = [layout.position(rank).batch for rank in range(len(reports))]
    busy = {part for part, has_calls in zip(parts, calls, strict=True) if has_calls}
    return Counter(
        _NO_PROMPT if part in busy else _NO_PICTURE
        for part, has_calls in zip(parts, calls, strict=True)
        if not has_calls
    )
