"""What a `Session` needs from the program that it runs in."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ...comfyui.setup import HostDescription


class Host(Protocol):
    """`nodes/remote_model` implements this for ComfyUI."""

    def describe(self) -> HostDescription | None:
        """Tell how workers can import the host's ComfyUI, or return None if there is none."""

    def check_cancel(self) -> None:
        """Raise if the user has cancelled."""

    def is_cancelled(self) -> bool:
        """Tell whether the user has cancelled, for where an exception has no node to end."""

    def progress(self, total: int) -> Callable[[], None]:
        """Show a progress bar, and return the function that advances it."""

    def free_memory(self, devices: Sequence[str], nbytes: int) -> None:
        """Unload the host's own models, until `nbytes` are free for each entry of `devices`."""

    def reclaimable_bytes(self, device: str) -> float:
        """Return how much `free_memory` could gain on that device."""

    def reserved_bytes(self, device: str) -> float:
        """Return how much workers must leave free on that device."""


class StandaloneHost:
    """The host of the `distri` command, which has no ComfyUI and holds nothing on a device."""

    def describe(self) -> None:
        return None

    def check_cancel(self) -> None:
        """Ctrl+C raises by itself."""

    def is_cancelled(self) -> bool:
        return False

    def progress(self, total: int) -> Callable[[], None]:
        return lambda: None

    def free_memory(self, devices: Sequence[str], nbytes: int) -> None:
        """There is no model to unload."""

    def reclaimable_bytes(self, device: str) -> float:
        return 0

    def reserved_bytes(self, device: str) -> float:
        return 0
