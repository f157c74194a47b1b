"""What all Distri models in one ComfyUI process share: the session, the files and the hub."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import folder_paths

from ...parallel_core.env import listen_address, read_secret
from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.runtime.host.profiler import HardwareProfiler
from ...parallel_core.runtime.host.session import Session
from ...parallel_core.runtime.host.stored_comparisons import StoredComparisons
from ...parallel_core.runtime.host.verdicts import VerdictFile
from ...parallel_core.runtime.network.hub import Hub
from ...parallel_core.runtime.network.identity import parse_address, versions
from .comfy_adapter import ComfyAdapter
from .recording import Recorder

log = logging.getLogger("distri")


@dataclass(frozen=True)
class HostServices:
    """The host's connections to ComfyUI, to its workers and to other machines.

    `start_host` makes one, which lives as long as the ComfyUI process. Node classes fetch it with
    `current_host`, and all code below them takes it as an argument.
    """

    comfy: ComfyAdapter
    session: Session
    profiler: HardwareProfiler
    hub: Hub | None  # This is None unless the operator lets other machines join.
    verdicts: VerdictFile
    comparisons: StoredComparisons
    recorder: Recorder = field(default_factory=Recorder)

    def joined_devices(self) -> list[RemoteDevice]:
        """The devices that other machines offer at this moment."""
        return self.hub.devices if self.hub else []

    def show_plan(self, node_ids: Sequence[str | None], text: str) -> None:
        """Have the page show `text` on the nodes with those ids, unless a comparison is running."""
        status = self.session.status
        if not status.is_aside:
            self.comfy.show_plan(node_ids, text, status.open_run.id if status.open_run else None)


_host: HostServices | None = None


def start_host() -> HostServices:
    """Make the process's services, unless they exist. No worker starts before one is needed."""
    global _host
    if _host is None:
        comfy = ComfyAdapter()
        session = Session(comfy)
        folder = Path(folder_paths.get_user_directory(), "distri")
        profiler = HardwareProfiler(comfy, session, folder / "measured.json")
        verdicts = VerdictFile(
            folder / "verdicts.json", comfy.describe(), Path(__file__).parents[1]
        )
        comparisons = StoredComparisons(
            folder / "comparisons.json", session, verdicts.code, _versions(comfy)
        )
        hub = _listen(comfy, session)
        _host = HostServices(comfy, session, profiler, hub, verdicts, comparisons)
    return _host


def current_host() -> HostServices:
    """Return the services to a node class, which ComfyUI constructs without arguments."""
    if _host is None:
        raise RuntimeError("Distri's nodes were used before `start_host` was called.")
    return _host


def _versions(comfy: ComfyAdapter) -> dict[str, str]:
    """A pack is not installed as a package, so only its project file has its number."""
    found = versions(Path(comfy.describe()["root"]))
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8")
    (number,) = re.findall(r'^version = "(.+)"', project, re.MULTILINE)
    return found | {"Distri": f"{number} ({found['Distri']})"}


def _listen(comfy: ComfyAdapter, session: Session) -> Hub | None:
    """Open the socket for other machines, if DISTRI_LISTEN is set. No workflow can turn it on."""
    if not (setting := listen_address()):
        return None
    try:
        address, our_versions = parse_address(setting), versions(Path(comfy.describe()["root"]))
        hub = Hub(address, read_secret(), our_versions, session.status.note_lasting_error)
    except (ValueError, OSError) as error:  # The workers on this machine are still usable.
        text = f"DISTRI_LISTEN is set, but no machine can join: {error}"
        log.error("Distri: %s", text)
        session.status.note_lasting_error(text)
        return None
    log.info("Distri: other machines can join at %s. The network must be a trusted one", setting)
    return hub
