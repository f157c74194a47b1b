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

import torch

from ..env import SECRET
from ..hardware.gpus import worker_view
from ..hardware.memory import MORE_MEMORY
from . import messages
from .messages import Frames
from .payloads import ReplyKind

_PIPE_BYTES = 1 << 20  # A latent fits into this, so it leaves in one piece.
_F_SETPIPE_SZ = 1031  # This is Linux's own number, since some builds of fcntl lack the name.
# These are Windows' exit codes for an access violation, for no memory and for the commit limit.
_SHORT_OF_COMMIT = (0xC0000005, 0xC0000017, 0xC000012D)
_COMPILER_CACHE = "TORCHINDUCTOR_CACHE_DIR"


class Process:
    """A parent's handle on one worker process. The parent is the host, or another machine's agent.

    A thread serves each of the two pipes, so that a worker which has stopped cannot block it.
    """

    def __init__(
        self,
        device: str,
        variables: Mapping[str, str],
        on_message: Callable[[ReplyKind, object], None],
    ) -> None:
        script = Path(__file__).parent / "worker" / "main.py"
        flags = ["-s"] if sys.flags.no_user_site else []  # ComfyUI's portable build runs so.
        self._process = subprocess.Popen(
            [sys.executable, *flags, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=worker_environment(os.environ, device) | dict(variables),
        )
        self.pid = self._process.pid
        self._send_queue: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        self._widen_pipes()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(on_message,), daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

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

    def encode(self, name: str, arguments: Mapping[str, object]) -> Frames:
        return messages.encode((name, arguments))

    def vote(self, verdict: bool) -> None:
        self.send(messages.VERDICTS[verdict])

    def send(self, frames: Frames) -> None:
        self._send_queue.put(frames)

    def kill(self) -> None:
        self._process.kill()  # It may be stuck in a collective, and holds nothing to save.
        self._send_queue.put(None)

    def wait(self) -> None:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(3)

    def _write(self) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:  # `_read` reports a death.
            while frames := self._send_queue.get():
                messages.write(pipe, frames)
                del frames

    def _read(self, on_message: Callable[[ReplyKind, object], None]) -> None:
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
        # Popen's `pipesize` would raise where the system's limit is lower.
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
    # Compiled kernels should outlast a reboot. torch's default is a temporary folder, and torch
    # writes that default into the host's variables, so it is told from a user's choice by name.
    if Path(variables.get(_COMPILER_CACHE) or "torchinductor_").name.startswith("torchinductor_"):
        with suppress(OSError, RuntimeError):  # Many containers have no home folder to write in.
            caches = Path(variables.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            (folder := caches / "distri" / "compiled").mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                variables[_COMPILER_CACHE] = str(folder)
    variables.setdefault("OMP_WAIT_POLICY", "passive")  # Ranks that share cores must not spin.
    return variables
