"""Runs one function on several ranks, as `torchrun` would, but with no port and no leftovers.

Ranks report through files in a private folder, and then wait to be ended. So a rank that fails
breaks no link, and its error is the only one.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ..comm.transport import Transport, require_distributed, transports_for
from ..hardware.gpus import worker_view
from ..runtime.host.worker_group import LINK_TEST_SECONDS
from ..runtime.process import threads_for, worker_environment


class RankError(RuntimeError):
    """A rank raised, died or could not reach the others."""


class _LinkError(RankError):
    pass


def run_on_ranks(function: Callable[..., Any], devices: Sequence[str], **arguments: Any) -> Any:
    """Rank 0's result of `function(device, **arguments)`. Both travel as JSON."""
    require_distributed()
    task = {
        "function": [function.__module__, function.__name__],
        "arguments": arguments,
        "devices": list(devices),
        "own_names": [worker_view(device)[0] for device in devices],
        "threads": threads_for(len(devices)),
    }
    *better, last = transports_for(devices)
    for transport in better:
        try:
            return _run(task, transport)
        except _LinkError as error:
            reason = transport.explain(str(error))
            print(f"distri: {transport.name} failed, so trying the next: {reason}", file=sys.stderr)
    try:
        return _run(task, last)
    except _LinkError as error:
        raise RankError(last.explain(str(error))) from None


def _run(task: dict[str, Any], transport: Transport) -> Any:
    with ExitStack() as stack:
        scratch = tempfile.TemporaryDirectory(prefix="distri-", ignore_cleanup_errors=True)
        folder = Path(stack.enter_context(scratch))
        (folder / "task").write_text(json.dumps(task | {"backend": transport.backend}))
        processes: list[subprocess.Popen[bytes]] = []
        stack.callback(_end, processes)
        for rank, device in enumerate(task["devices"]):
            # Only rank 0 is heard, so progress and warnings show once.
            log = stack.enter_context((folder / f"{rank}.log").open("wb")) if rank else None
            command = [sys.executable, Path(__file__).with_name("rank.py"), folder, str(rank)]
            variables = worker_environment(os.environ, device) | transport.environment(rank)
            processes.append(
                subprocess.Popen(
                    list(map(str, command)),
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=variables,
                )
            )
        return _watch(folder, processes, task["devices"])


def _end(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.communicate()  # closing its input also ends what a launcher on Windows started


def _watch(folder: Path, processes: Sequence["subprocess.Popen[bytes]"], devices: list[str]) -> Any:
    def having(stage: str) -> list[int]:
        return [rank for rank in range(len(devices)) if (folder / f"{rank}.{stage}").exists()]

    def read(rank: int, stage: str) -> Any:
        return json.loads((folder / f"{rank}.{stage}").read_text())

    meeting_since = time.monotonic()
    while len(having("done")) < len(devices):
        time.sleep(0.05)
        failed = having("failed")  # before deaths are looked for, which make the others fail
        has_started = len(having("started")) == len(devices)
        is_meeting = has_started and len(having("joined")) < len(devices)
        kind = _LinkError if is_meeting else RankError
        if failed:
            time.sleep(0.2)  # a process closes its links before it counts as dead
        for rank, process in enumerate(processes):
            if (code := process.poll()) is not None:
                raise kind(f"Worker {rank} on {devices[rank]} {_death(folder, rank, code)}")
        if failed:
            rank = min(failed, key=lambda rank: read(rank, "failed")["time"])
            raise kind(f"Worker {rank} on {devices[rank]} failed: {read(rank, 'failed')['error']}")
        if not is_meeting:
            meeting_since = time.monotonic()
        elif time.monotonic() - meeting_since > LINK_TEST_SECONDS:
            raise kind(f"The workers did not meet in {LINK_TEST_SECONDS} s. Run: distri doctor")
    return read(0, "done")


def _death(folder: Path, rank: int, code: int) -> str:
    if code == -9:
        return "was killed, which usually means that the machine ran out of RAM."
    log = folder / f"{rank}.log"
    last = log.read_text(errors="replace").splitlines()[-5:] if log.exists() else []
    return "\n".join([f"ended with exit code {code}.", *last])
