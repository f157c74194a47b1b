"""Takes a comparison from the user's request through ComfyUI's queue to its result.

queued --> running --> finished, cancelled or failed
   +-----> cancelled
"""

import logging
import threading
import time
import uuid
from typing import TYPE_CHECKING

import comfy.model_management

from ..remote_model.auto_limits import message_of
from ..remote_model.host import HostServices
from ..remote_model.prompt_use import our_classes_in
from ..remote_model.running_prompt import QueueItem
from .keys import Comparison, ComparisonStatus, Result, State
from .obstacles import CannotCompare, last_run, obstacle
from .result import result_of
from .sides import Sides

if TYPE_CHECKING:
    from server import PromptServer

_LAST_STAGES = {"finished": "Finished", "cancelled": "Cancelled", "failed": "Failed"}

log = logging.getLogger("distri")


class Comparer:
    """Holds the comparison in progress, or the last one. It lives as long as ComfyUI.

    `run` is for the thread that executes prompts, and any thread may call the other methods.
    """

    def __init__(self, host: HostServices, server: "PromptServer") -> None:
        self._host, self._server, self._queue = host, server, server.prompt_queue
        self._lock = threading.Lock()
        self._comparison: Comparison | None = None
        self._item_id: str | None = None
        self._item_ids: set[str] = set()  # A cancelled one's item may have left the queue already.

    def status(self) -> ComparisonStatus:
        with self._lock:
            refusal = self._refusal()
            comparison = self._comparison.copy() if self._comparison else None
            return ComparisonStatus(cannot_compare=refusal, comparison=comparison)

    def start(self) -> None:
        """Queue a comparison, or raise `CannotCompare`."""
        with self._lock:
            if refusal := self._refusal():
                raise CannotCompare(refusal)
            run = last_run(self._host)
            self._comparison = Comparison(
                state="queued",
                run_id=run.id if run else None,
                stage="Waiting in ComfyUI's queue",
                progress=0.0,
                message=None,
                result=None,
                report=None,
            )
            number, self._item_id = self._server.number, str(uuid.uuid4())
            self._server.number += 1
            self._item_ids.add(self._item_id)
            extra_data = {"create_time": int(time.time() * 1000)}
            self._queue.put((number, self._item_id, {}, extra_data, [], {}))

    def cancel(self) -> None:
        """Cancel the comparison, if there is one. No prompt is touched."""
        with self._lock:
            if self._state == "queued":
                self._queue.delete_queue_item(lambda item: item[1] == self._item_id)
                self._end("cancelled")
            elif self._state == "running":
                # The lock keeps it running, and the next prompt clears this flag as it starts.
                comfy.model_management.interrupt_current_processing(True)

    def has_queued(self, item_id: str) -> bool:
        """Only the id tells, since another pack may add to any prompt on its way."""
        return item_id in self._item_ids

    def run(self, item_id: str) -> None:
        """Take the turn of an item of the queue. Whatever goes wrong ends up in the status."""
        with self._lock:
            if (self._item_id, self._state) != (item_id, "queued"):
                return
            assert self._comparison
            comfy.model_management.interrupt_current_processing(False)
            run = last_run(self._host)
            self._comparison.update({"state": "running", "run_id": run.id if run else None})
        state: State = "failed"
        message = result = report = None
        # Whatever is logged from here on must not replace the last prompt's warnings.
        with self._host.session.status.aside() as own:
            try:
                result, report = self._compare()
                result["notes"] += own.warnings.listed()
                state = "finished"
            except comfy.model_management.InterruptProcessingException:
                state = "cancelled"
            except CannotCompare as error:
                message = str(error)
            except Exception as error:
                log.exception("Distri: the comparison with one card failed")
                message = message_of(error)
        with self._lock:
            self._end(state, message)
            self._comparison.update({"result": result, "report": report})

    @property
    def _state(self) -> State | None:
        return self._comparison["state"] if self._comparison else None

    def _compare(self) -> tuple[Result, str]:
        host = self._host
        if refusal := obstacle(host, self._is_unloading()):
            raise CannotCompare(refusal)
        recording = host.recorder.last
        assert recording
        log.info("Distri: comparing %s with one card", recording.run.plan.name)
        sides = Sides(host, recording, self._note_progress)
        stock = sides.time_stock()
        plan = sides.time_plan()
        result = result_of(recording.run.summary(), sides, stock, plan)
        report = host.comparisons.keep(recording.run, result)
        log.info("%s", report)
        return result, report

    def _note_progress(self, stage: str, progress: float) -> None:
        with self._lock:
            assert self._comparison
            self._comparison.update({"stage": stage, "progress": progress})

    def _end(self, state: State, message: str | None = None) -> None:
        assert self._comparison
        self._comparison.update({"state": state, "stage": _LAST_STAGES[state], "message": message})
        if state == "finished":
            self._comparison["progress"] = 1.0

    def _refusal(self) -> str | None:
        running, waiting = self._queue.get_current_queue_volatile()
        items = [QueueItem.of(item) for item in (*running, *waiting)]
        # ComfyUI tells no one when it deletes an item, so that is noticed here.
        if self._state == "queued" and all(item.id != self._item_id for item in items):
            self._end("cancelled", "The comparison was removed from ComfyUI's queue.")
        if self._state in ("queued", "running"):
            return f"A comparison is already {self._state}. Wait for it, or cancel it."
        if any(map(our_classes_in, items)):
            return None  # That prompt may make another run, so the answer waits for its end.
        return obstacle(self._host, self._is_unloading())

    def _is_unloading(self) -> bool:
        return frees_models(self._queue.get_flags(reset=False))


def frees_models(flags: dict[str, object]) -> bool:
    """Whether these flags of the queue, which POST /free sets, have ComfyUI let go of models."""
    return bool(flags.get("unload_models") or flags.get("free_memory"))
