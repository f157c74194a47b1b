"""Collects the warnings that other code logs, where it has no other way to tell of a fault."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def text_of(record: logging.LogRecord) -> str:
    """A message that does not fit its arguments costs another pack a line of the log, no more."""
    try:
        return record.getMessage()
    except Exception:
        return str(record.msg)


@contextmanager
def noting_complaints(are_logged: bool = True) -> Iterator[list[str]]:
    """Collect ComfyUI's warnings on this thread. It logs a patch that fails, and goes on."""
    complaints: list[str] = []
    thread, level = threading.get_ident(), logging.root.level

    def note(record: logging.LogRecord) -> bool:
        is_shown = record.levelno >= level
        if record.thread != thread:
            return is_shown
        if record.levelno >= logging.WARNING:
            complaints.append(text_of(record))
        return is_shown and are_logged

    logging.root.addFilter(note)
    if level > logging.WARNING:  # Under --verbose ERROR no warning would be made at all.
        logging.root.setLevel(logging.WARNING)
    try:
        yield complaints
    finally:
        if level > logging.WARNING:
            logging.root.setLevel(level)
        logging.root.removeFilter(note)
