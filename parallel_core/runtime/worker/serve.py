"""A worker's loop: it reads the host's requests from a pipe, and answers them one after another."""

import logging
import os
import queue
import threading
import traceback
from functools import partial
from typing import IO

import torch

from ...engine.cuda_graphs import BrokenCapture
from ...hardware.memory import MORE_MEMORY, is_out_of_memory, is_refusal_of_ram
from .. import messages
from ..heartbeat import Heartbeat
from ..payloads import NOT_OURS, Failure, ReplyKind
from ..protocol import RULES
from .worker import Worker


# This mode lasts over all requests, since leaving it would undo the host's flags for autocast.
@torch.inference_mode()
def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    """Run until `requests` ends, which it does when the host does."""
    pending: queue.SimpleQueue[list[bytearray]] = queue.SimpleQueue()
    verdicts: queue.SimpleQueue[list[bytearray]] = queue.SimpleQueue()
    lock = threading.Lock()

    def listen() -> None:
        # This has its own thread, so that the host's end is noticed even inside a collective.
        try:
            while True:
                frames = messages.read(requests)
                (verdicts if frames in messages.VERDICTS else pending).put(frames)
                del frames  # Its tensors must not stay in memory while this thread waits.
        except (EOFError, OSError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def reply(kind: ReplyKind, value: object) -> None:
        frames = messages.encode((kind, value))
        with lock:
            messages.write(replies, frames)

    def vote(verdict: bool) -> bool:
        reply("vote", verdict)
        return verdicts.get() == messages.VERDICTS[True]

    class LogToHost(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            level, text = record.levelno, record.getMessage()
            if record.name != "distri":
                text = NOT_OURS + text
            if name == "start":  # ComfyUI's imports warn of its installation, and of no run.
                level = min(level, logging.INFO)
            reply("log", (level, text))

    name = ""  # This names the request in progress.
    replies.write(messages.GREETING)
    logging.root.addHandler(LogToHost())
    logging.getLogger("distri").setLevel(logging.INFO)
    threading.Thread(target=listen, daemon=True).start()
    heartbeat = Heartbeat(partial(reply, "heartbeat"), lambda: worker.collectives)
    worker: Worker = Worker(vote, heartbeat.advance)
    handlers = {name: getattr(worker, name) for name in RULES}
    while True:
        name = ""
        try:
            frames = pending.get()
            heartbeat.working.set()
            name, arguments = messages.decode(frames)
            reply("result", handlers[name](**arguments))
            del frames, arguments
        except Exception as error:
            reply("error", _failure(name, error))
        heartbeat.working.clear()


def _failure(request_name: str, error: Exception) -> Failure:
    summary = f"{type(error).__name__}: {error}"
    if is_refusal_of_ram(error) and MORE_MEMORY not in summary:
        summary += f" {MORE_MEMORY}"
    may_refuse = request_name in RULES and RULES[request_name].may_refuse
    return Failure(
        summary=summary,
        refusal=str(error) if isinstance(error, ValueError | OSError) else None,
        traceback=traceback.format_exc(),
        out_of_memory=is_out_of_memory(error),
        broke_capture=isinstance(error, BrokenCapture),
        fatal=not (may_refuse and isinstance(error, ValueError)),
    )
