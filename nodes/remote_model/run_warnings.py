"""Warnings whose cause recurs at every step."""

import logging

log = logging.getLogger("distri")


class RunWarnings:
    """Logs each warning once. It lives in the host, as long as a run."""

    def __init__(self) -> None:
        self._logged: set[str] = set()

    def warn(self, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.warning("Distri: %s", text)

    def warn_unsplit(self, reason: str) -> None:
        """Say why some calls cannot be split by tokens or bands."""
        self.warn(f"{reason}, so in those calls every worker computes the whole image")
