"""Runs one function on several ranks, as `torchrun` would, but with no port and no leftovers.

The ranks are ordinary workers, so they start, choose a transport and end as ComfyUI's do.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import TypeVar, cast

import torch

from ..comm.transport import require_distributed
from ..runtime.host.interface import StandaloneHost
from ..runtime.host.pool import FailedWorker, WorkerError
from ..runtime.host.status import Status
from ..runtime.host.worker_group import LinkError, WorkerGroup
from ..runtime.protocol import Requests, request

_SIGKILL = 9  # Windows' `signal` module lacks the name.

_Result = TypeVar("_Result")


class RankError(RuntimeError):
    """A rank raised, died or could not reach the others."""


def run_on_ranks(
    function: Callable[..., _Result], devices: Sequence[str], **arguments: object
) -> _Result:
    """Return rank 0's result of `function(device, **arguments)`, which must be importable."""
    require_distributed()
    module, name = function.__module__, function.__name__
    run = request(Requests.run_function, module=module, name=name, arguments=arguments)
    with closing(WorkerGroup(StandaloneHost(), Status())) as workers:
        try:
            pool = workers.ensure_world(tuple(devices))
            # The function reports no progress, so only torch's own timeouts end a hang in it.
            pool.grace_seconds = math.inf
            return cast(_Result, pool.ask(dict.fromkeys(range(len(devices)), run))[0])
        except LinkError as error:
            raise RankError(f"{error}\nRun: distri doctor") from None
        except (WorkerError, torch.cuda.OutOfMemoryError) as error:
            failed = workers.pool.failed if workers.pool else None
            raise RankError(_describe(failed) if failed else str(error)) from None


def _describe(failed: FailedWorker) -> str:
    """The pool's own messages speak of ComfyUI and its next run, which a command does not have."""
    worker = f"Worker {failed.rank} on {failed.device}"
    if failure := failed.failure:
        # A refusal says all in its message. Anything else may be a bug, and needs its traceback.
        return f"{worker} failed: {(failure['refusal'] or failure['traceback']).strip()}"
    if failed.exit_code == -_SIGKILL:
        return f"{worker} was killed, which usually means that the machine ran out of RAM."
    return f"{worker} ended with exit code {failed.exit_code}. Its last output is above."
