"""The one road from the log to the status. To warn in both, code calls `log.warning`.

A warning goes to the run in progress, or else to its prompt, and the log gets it once for either.
So one whose cause recurs may be logged at every call, and by every rank. One that is logged under
a plan is taken to be about that plan.
"""

import logging
import re
from collections.abc import Iterable

from ...parallel_core.complaints import text_of
from ...parallel_core.runtime.host.status import Status
from ...parallel_core.runtime.payloads import NOT_OURS
from .prompt_history import last_prompt
from .running_prompt import running_node_id, running_prompt_id

_SENDER = re.compile(r"^(Distri( worker \d+)?: )+")

log = logging.getLogger("distri")


def warn_of(texts: Iterable[str]) -> None:
    for text in texts:
        log.warning("Distri: %s", text)


def show_in(status: Status) -> None:
    """From now on the status has all of Distri's warnings, and what else a run's node warns of."""

    def note_ours(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return logging.root.isEnabledFor(record.levelno)
        prompt_id = running_prompt_id()
        # One that comes between prompts, as when a machine leaves, shows until the next prompt.
        last = None if prompt_id else last_prompt(status.history)
        text = _SENDER.sub("", record.getMessage())
        is_new = status.note_warning(text, last["prompt_id"] if last else prompt_id)
        return (is_new or prompt_id is None) and logging.root.isEnabledFor(record.levelno)

    class NoteOthers(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            """This holds the handler's lock, so it must not ask ComfyUI's queue for anything."""
            if (run := status.open_run) and running_node_id() and record.name != log.name:
                run.note_warning(NOT_OURS + text_of(record))

    # Under --verbose ERROR no warning would be made at all. The filter keeps them out of that log.
    log.setLevel(min(log.getEffectiveLevel(), logging.WARNING))
    log.addFilter(note_ours)
    logging.root.addHandler(NoteOthers(logging.WARNING))
