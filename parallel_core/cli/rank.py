"""A rank of `launcher` starts here, as a script. It leaves when its standard input ends."""

import importlib
import json
import os
import shutil
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any


def main(folder: Path, rank: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent; we follow it out
    # A copy, as Windows cannot load some libraries while a thread reads the standard input.
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    follower = threading.Thread(target=_follow, args=(parent, folder))
    follower.start()
    # The parent's copy of the package, and not this folder's modules.
    here = Path(__file__).resolve().parent
    sys.path[:] = [str(here.parents[1]), *(p for p in sys.path if Path(p).resolve() != here)]

    def report(stage: str, value: Any = None) -> None:
        scratch = folder / f"{rank}.part"
        scratch.write_text(json.dumps(value))
        scratch.replace(folder / f"{rank}.{stage}")

    try:
        task = json.loads((folder / "task").read_text())
        module, name = task["function"]
        function = getattr(importlib.import_module(module), name)
        report("started")
        _store = _join(folder, rank, task)
        report("joined")
        result = function(task["own_names"][rank], **task["arguments"])
        sys.stdout.flush()
        report("done", result)
    except BaseException as error:
        # A refusal says all in its words. Anything else may be a bug, and needs its place.
        text = str(error) if isinstance(error, ValueError | OSError) else traceback.format_exc(-4)
        with suppress(OSError):  # the parent is gone, and the folder with it
            report("failed", {"time": time.time(), "error": text.strip()})
    follower.join()


def _follow(parent: int, folder: Path) -> None:
    os.read(parent, 1)
    shutil.rmtree(folder, ignore_errors=True)  # a parent that was killed could not
    os._exit(1)


def _join(folder: Path, rank: int, task: dict[str, Any]) -> Any:
    """Returns the store, which must live as long as the rank makes groups."""
    import torch

    from parallel_core import Plan
    from parallel_core.comm.backends import init_default_group
    from parallel_core.comm.mesh import build_mesh, check_links
    from parallel_core.comm.rendezvous import open_store

    device, size = torch.device(task["own_names"][rank]), len(task["devices"])
    torch.set_num_threads(task["threads"])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if task["backend"] == "nccl" else task["backend"]
    store = open_store(str(folder / "store"), size, backend)
    init_default_group(backend, store=store, rank=rank, world_size=size)
    check_links(build_mesh(Plan(ring=size)), device)
    return store


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
