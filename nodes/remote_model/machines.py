"""Other machines, if the operator has turned that on. No workflow can."""

import logging
from pathlib import Path

from ...parallel_core.env import listen_address, read_secret
from ...parallel_core.hardware.devices import RemoteDevice
from ...parallel_core.runtime.network.hub import Hub
from ...parallel_core.runtime.network.identity import parse_address, versions
from .host import HOST, SESSION

log = logging.getLogger("distri")


def _listen() -> Hub | None:
    if not (setting := listen_address()):
        return None
    try:
        address, ours = parse_address(setting), versions(Path(HOST.describe()["root"]))
        hub = Hub(address, read_secret(), ours, SESSION.status.note_error)
    except (ValueError, OSError) as error:  # this machine's own workers still serve
        log.error("Distri: %s", text := f"DISTRI_LISTEN is set, but no machine can join: {error}")
        SESSION.status.note_error(text)
        return None
    log.info("Distri: other machines can join at %s. The network must be a trusted one", setting)
    return hub


_HUB = _listen()


def joined_devices() -> list[RemoteDevice]:
    return _HUB.devices if _HUB else []
