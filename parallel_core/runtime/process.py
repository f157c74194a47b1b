"""One worker process and its pipes."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..env import SECRET
from ..hardware.gpus import worker_view
from ..hardware.memory import MORE_MEMORY
from . import messages

_PIPE_BYTES = 1 << 20  # a latent fits, so it leaves in one piece
_F_SETPIPE_SZ = 1031  # Linux's own number, for a Python whose fcntl was built without the name
# Windows' exit codes for an access violation, for no memory and for the commit limit.
_SHORT_OF_COMMIT = (0xC0000005, 0xC0000017, 0xC000012D)
_COMPILED = "TORCHINDUCTOR_CACHE_DIR"


class Process:
    """Threads serve both pipes, so that a worker which has stopped cannot stop the host."""

    def __init__(
        self, device: str, variables: Mapping[str, str], on_message: Callable[[str, Any], None]
    ) -> None:
        script = Path(__file__).parent / "worker" / "main.py"
        self._process = subprocess.Popen(
            [sys.executable, *["-s"] * sys.flags.no_user_site, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(os.environ, device) | dict(variables),
        )
        self.pid = self._process.pid
        self._outbox: queue.SimpleQueue[list[Any] | None] = queue.SimpleQueue()
        self._widen_pipes()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(on_message,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def cause_of_death(self) -> str:
        code = self._process.poll()
        if code in _SHORT_OF_COMMIT:
            remedy = MORE_MEMORY.removesuffix(".")
            return f"with exit code {code}, which often means too small a page file. {remedy}"
        if code is None or code >= 0:
            return f"with exit code {code}"
        if code == -signal.SIGKILL:
            return "by SIGKILL, which usually means that the machine ran out of RAM"
        return f"by signal {-code} ({signal.strsignal(-code)})"

    def exit_message(self) -> str:
        return f"died {self.cause_of_death()}. ComfyUI's console has its last words"

    def encode(self, method: str, arguments: dict[str, Any]) -> list[Any]:
        return messages.encode((method, arguments))

    def vote(self, verdict: bool) -> None:
        self.send(messages.VERDICTS[verdict])

    def send(self, frames: list[Any]) -> None:
        self._outbox.put(frames)

    def kill(self) -> None:
        self._process.kill()  # it may be stuck in a collective, and holds nothing to save
        self._outbox.put(None)

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # a death is for `_read` to report
            while frames := self._outbox.get():
                messages.write(pipe, frames)
                del frames

    def _read(self, on_message: Callable[[str, Any], None]) -> None:
        assert self._process.stdout
        try:
            with self._process.stdout as pipe, suppress(EOFError):
                while (line := pipe.readline()) and not line.endswith(messages.GREETING):
                    pass
                while True:
                    on_message(*messages.decode(messages.read(pipe)))
        finally:
            on_message("exit", None)

    def _widen_pipes(self) -> None:
        # Not Popen's `pipesize`, which raises where the system's limit is lower.
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._process.stdin, self._process.stdout)):
                with suppress(OSError):
                    fcntl.fcntl(pipe, _F_SETPIPE_SZ, _PIPE_BYTES)


def threads_for(workers: int) -> int:
    """Each worker's part of this machine's CPU threads."""
    return max(torch.get_num_threads() // max(workers, 1), 1)


def worker_environment(host: Mapping[str, str], device: str) -> dict[str, str]:
    """The host's variables, less its `cudaMallocAsync` allocator, which NCCL and graphs dislike."""
    variables = {name: value for name, value in host.items() if name != SECRET}
    for name in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        options = variables.pop(name, "").split(",")
        if kept := [option for option in options if option and "cudaMallocAsync" not in option]:
            variables[name] = ",".join(kept)
    variables |= worker_view(device)[1]
    if device == "cpu":
        # glibc would hand each freed activation back to the system, and fault it in again.
        heap = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
        variables = heap | variables
    # torch's default is a temporary folder, and torch writes that into the host's variables.
    if Path(variables.get(_COMPILED) or "torchinductor_").name.startswith("torchinductor_"):
        with suppress(OSError, RuntimeError):  # no home to write in, as in many containers
            caches = Path(variables.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := caches / "distri" / "compiled").mkdir(parents=True, exist_ok=True)
            variables |= {_COMPILED: str(folder)} if os.access(folder, os.W_OK) else {}
    variables.setdefault("OMP_WAIT_POLICY", "passive")  # ranks that share cores must not spin
    return variables
