"""A worker process's loop: it runs the host's requests, one after another."""

import logging
import os
import queue
import threading
import traceback
from functools import partial
from typing import IO, Any

import torch

from ...engine.cuda_graphs import BrokenCapture
from ...hardware.memory import MORE_MEMORY, is_out_of_memory, is_refusal_of_ram
from .. import messages
from ..heartbeat import Heartbeat
from .worker import Worker

# These involve no other rank, so after a failure in them the pool can stay.
_SOLITARY = {"open", "survey", "place", "patch"}


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    pending: queue.SimpleQueue[list[bytearray]] = queue.SimpleQueue()
    verdicts: queue.SimpleQueue[list[bytearray]] = queue.SimpleQueue()
    lock = threading.Lock()

    def listen() -> None:
        # On its own thread, so that the host's end is noticed even inside a collective.
        try:
            while True:
                frames = messages.read(requests)
                (verdicts if frames in messages.VERDICTS else pending).put(frames)
                del frames
        except (EOFError, OSError):
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    def reply(kind: str, value: Any) -> None:
        frames = messages.encode((kind, value))
        with lock:
            messages.write(replies, frames)

    def vote(verdict: bool) -> bool:
        reply("vote", verdict)
        return verdicts.get() == messages.VERDICTS[True]

    class ToHost(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            reply("log", (record.levelno, record.getMessage()))

    replies.write(messages.GREETING)
    logging.root.addHandler(ToHost())
    logging.getLogger("distri").setLevel(logging.INFO)
    threading.Thread(target=listen, daemon=True).start()
    pulse = Heartbeat(partial(reply, "pulse"))
    worker = Worker(vote, pulse.advance)
    while True:
        method = ""
        try:
            frames = pending.get()
            pulse.working.set()
            with torch.inference_mode():
                method, arguments = messages.decode(frames)
                reply("result", getattr(worker, method)(**arguments))
            del frames, arguments
        except Exception as error:
            summary = f"{type(error).__name__}: {error}"
            if is_refusal_of_ram(error) and MORE_MEMORY not in summary:
                summary += f" {MORE_MEMORY}"
            failure = {
                "summary": summary,
                "broke_capture": isinstance(error, BrokenCapture),
                "traceback": traceback.format_exc(),
                "out_of_memory": is_out_of_memory(error),
                "fatal": method not in _SOLITARY or not isinstance(error, ValueError),
            }
            reply("error", failure)
        pulse.working.clear()
