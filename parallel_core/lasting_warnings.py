"""Warnings whose cause shows once and then lasts, so that each later run must hear of it too."""

import gc
import logging
from collections.abc import Container
from weakref import WeakKeyDictionary

_by_owner: WeakKeyDictionary[object, list[str]] = WeakKeyDictionary()

log = logging.getLogger("distri")


def warn_while(owner: object, text: str) -> None:
    """Log `text` once, and keep it for `repeat` as long as `owner` lives."""
    if text not in _by_owner.get(owner, ()):
        keep(owner, text)
        log.warning("%s", text)


def keep(owner: object, text: str) -> None:
    """As `warn_while`, for a warning that has been logged already."""
    _by_owner.setdefault(owner, []).append(text)


def repeat(but_for: Container[object] = ()) -> None:
    """Log again the warnings of all living owners but those in `but_for`."""
    if _by_owner:
        gc.collect()  # An owner that has been dropped may linger in a cycle.
    for owner, texts in list(_by_owner.items()):
        for text in texts if owner not in but_for else ():
            log.warning("%s", text)
