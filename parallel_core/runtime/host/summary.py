"""The log's account of a run, from the workers' reports."""

import logging

from ...plan import compression_of, describe
from ..job import Job
from ..payloads import RunReport

log = logging.getLogger("distri")


def log_run(job: Job, reports: list[RunReport]) -> None:
    first = reports[0]
    if "exact" not in first:  # The run made no call.
        return
    path = f"{first['replayed']} replayed as CUDA graphs"
    if first["eager_because"]:
        path = f"eager, because {first['eager_because']}"
    idle = sum(not any(map(report.get, ("exact", "stale", "unsplit"))) for report in reports)
    cause = "no two prompts could run side by side"
    if job.plan.batch > 1:
        cause = "the batch had no part for them"
    log.info(
        "Distri: %s on %s: %d %s and %d stale calls%s; %s%s",
        describe(job.plan),
        ", ".join(job.devices),
        first["exact"],
        "exact" if compression_of(job.plan) == "none" else "compressed",
        first["stale"],
        f", and {first['unsplit']} unsplit" if first["unsplit"] else "",
        path,
        f"; {idle} of the workers idled, as {cause}" if idle else "",
    )
    if job.plan.compile and not first["compiled"]:
        log.warning("Distri: no block ran compiled, for a patch, offload or the compiler")
    if first["cache"]:
        log.info("Distri: %s", first["cache"])
