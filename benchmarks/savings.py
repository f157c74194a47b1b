"""What a skipped step costs, and what streaming the weights costs in time and in RAM."""

import os
import statistics
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path

import torch

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.plan import MAX_THRESHOLD
from workload import Call, Case, pack_host, seconds, through_workers

_WARM_CALLS = 3
_WARM_STEPS = 12  # After these, every execution mode has run and been captured.


def skip_cost(source: Source, case: Case, plan: Plan, repeats: int) -> None:
    """Time skipped and computed steps. The highest threshold makes even random weights skip."""
    session = pack_host().session
    if plan.cache != "taylorseer":
        plan = replace(plan, cache_threshold=MAX_THRESHOLD)
    torch.set_num_threads(plan.world_size)
    with through_workers(source, plan, case) as call:
        times = [seconds(call) for _ in range(_WARM_STEPS + 5 * repeats)]
    skips = {*session.reports[0]["skipped_steps"]}
    steady = range(_WARM_STEPS, len(times))
    if not skips.intersection(steady):
        print("  measured    no step was skipped")
        return
    skipped = statistics.median(times[step] for step in steady if step in skips)
    computed = statistics.median(times[step] for step in steady if step not in skips)
    print(
        f"  measured    a skipped step takes {skipped * 1e3:.1f} ms and a computed one "
        f"{computed * 1e3:.1f} ms: {skipped / computed:.1%}"
    )


def offload_cost(
    source: Source, case: Case, plan: Plan, repeats: int, percent: int | None, cap: str
) -> None:
    """Time calls with offload and then without, on the same workers. `cap` is for the first."""
    session, before = pack_host().session, {}
    torch.set_num_threads(plan.world_size)

    def steady(call: Call) -> float:
        return statistics.median([seconds(call) for _ in range(_WARM_CALLS + repeats)][-repeats:])

    def loading(pids: list[int]) -> AbstractContextManager[None]:
        return nullcontext(before.update(_ram(pids)))

    os.environ["DISTRI_MEMORY_GB"] = cap
    with through_workers(source, plan, case, loading, percent) as call:
        private = _ram(session.pids)["Pss_Anon"] - before["Pss_Anon"]
        streamed, shared = steady(call), _ram(session.pids)["Pss_Shmem"]
    report, whole = session.reports[0], session._placement.sizes[0].total * plan.tp
    traffic = report.get("streamed_bytes", 0) / (_WARM_CALLS + repeats)
    held = report["memory"].get("peak") or report["memory"]["held"]
    print(f"  measured    {traffic / 1e9:.2f} GB streamed a call, {held / 1e9:.2f} GB on a device")
    print(
        f"  measured    RAM of all ranks: {shared / 1e9:.2f} GB shared and {private / 1e9:.2f} GB "
        f"private, {(shared + private) / whole:.2f} times the model"
    )
    del os.environ["DISTRI_MEMORY_GB"]
    if plan.world_size <= (torch.cuda.device_count() or os.cpu_count() or 1):
        with through_workers(source, plan, case, resident_percent=100) as call:
            resident = steady(call)
        print(
            f"  measured    {streamed * 1e3:.1f} ms streamed against {resident * 1e3:.1f} ms "
            f"resident: {streamed / resident - 1:+.1%}"
        )
    session.close()


def _ram(pids: list[int]) -> dict[str, int]:
    """Sum the processes' proportional set sizes, without the file cache. Off Linux they are 0."""
    paths = [path for pid in pids if (path := Path(f"/proc/{pid}/smaps_rollup")).exists()]
    texts = [path.read_text() for path in paths]
    return {
        field: sum(int(text.partition(f"{field}:")[2].split()[0]) * 1024 for text in texts)
        for field in ("Pss_Shmem", "Pss_Anon")
    }
