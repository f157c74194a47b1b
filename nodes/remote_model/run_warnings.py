"""Warnings whose cause recurs at every step."""

import logging

from ...parallel_core.runtime.host.status import Status

log = logging.getLogger("distri")


class RunWarnings:
    """Logs each warning once. It lives in the host, as long as a run."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._logged: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.warning("Distri: %s", text)

    def warn_in_panel(self, text: str) -> None:
        """Say in the panel too that a part of what the user has set, such as a card, is unused."""
        self.warn(text)
        self._status.note_warning(f"{text}.")

    def warn_unsplit(self, reason: str) -> None:
        """Say why some calls cannot be split by tokens or bands."""
        self.warn(f"{reason}, so in those calls every worker computes the whole image")
