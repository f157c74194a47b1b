"""A file of results that are slow to make. If it cannot be read or written, a run goes on."""

import hashlib
import json
import logging
import os
from contextlib import suppress
from pathlib import Path

_MAX_ENTRIES = 1000  # Beyond this many, the oldest entries go.

log = logging.getLogger("distri")


def digest(*facts: object) -> str:
    """Make an entry's key, from which none of the facts can be read back."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


class JsonFile:
    """One JSON object in a file, and the entries that must not or could not be written there.

    It lives in the host, as long as its owner. For the log, `contents` names the entries, and
    `if_damaged` says what follows from their loss.
    """

    def __init__(self, path: Path, contents: str, if_damaged: str) -> None:
        self._path, self._contents, self._if_damaged = path, contents, if_damaged
        self._unsaved: dict[str, object] = {}

    def entries(self, warn: bool = True) -> dict[str, object]:
        try:
            return {**json.loads(self._path.read_text(encoding="utf-8")), **self._unsaved}
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (OSError, ValueError, TypeError, RecursionError):
            if warn and not self._unsaved:
                self.warn_of_damage()
        return dict(self._unsaved)

    def put(self, key: str, value: object, is_lasting: bool) -> None:
        """Keep an entry until the process ends, and in the file too if it `is_lasting`."""
        self._unsaved[key] = value
        if not is_lasting:
            return
        entries = self.entries(warn=False).items()
        lasting = [(k, v) for k, v in entries if k == key or k not in self._unsaved]
        scratch = self._path.with_suffix(f".{os.getpid()}")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(dict(lasting[-_MAX_ENTRIES:]), indent=1)
            scratch.write_text(text, encoding="utf-8")
            scratch.replace(self._path)
            del self._unsaved[key]
        except OSError as error:
            with suppress(OSError):
                scratch.unlink()
            log.warning("Distri: %s last only until a restart: %s", self._contents, error)

    def warn_of_damage(self) -> None:
        log.warning("Distri: %s is damaged, so %s", self._path, self._if_damaged)
