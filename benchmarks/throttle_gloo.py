"""Slows gloo down, on a loopback interface that only this program uses. Linux only."""

import os
import shutil
import subprocess
from collections.abc import Sequence

_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
# The bucket lets a burst pass at no cost, so it is small, and packets must be smaller still.
_BUCKET = "tbf burst 32kb limit 64mb rate"
_SETUP = (
    f"ip link set lo up mtu 16000 && tc qdisc add dev lo root {_BUCKET} 1gbit"
    # Each connection may queue little, so they take turns as on a bus. Otherwise a halo would wait
    # behind megabytes of another group's. The setting is the namespace's own.
    " && echo 16000 > /proc/sys/net/ipv4/tcp_limit_output_bytes"
)


def run_privately(command: Sequence[str]) -> int:
    """Run `command` in a new network namespace, which ends with it."""
    unshare = ["unshare", "--net"]
    if os.name == "posix" and os.getuid() > 0:
        unshare.append("--map-root-user")
    variables = os.environ | {"PATH": _PATH, "GLOO_SOCKET_IFNAME": "lo"}
    if not shutil.which("unshare", path=_PATH) or subprocess.call(
        [*unshare, "sh", "-c", _SETUP], env=variables
    ):
        raise SystemExit(
            "Cannot throttle a private network. That takes Linux with the tbf queue (modprobe "
            "sch_tbf), the packages util-linux and iproute2, and either root or unprivileged user "
            "namespaces. In a container, also add the capabilities SYS_ADMIN and NET_ADMIN."
        )
    script = f'{_SETUP} && tc qdisc del dev lo root && exec "$@"'
    variables["DISTRI_OUTER_NETWORK"] = os.readlink("/proc/self/ns/net")
    return subprocess.call([*unshare, "sh", "-c", script, "sh", *command], env=variables)


def is_private() -> bool:
    """Whether this process was started by `run_privately`."""
    outer = os.environ.get("DISTRI_OUTER_NETWORK")
    return outer is not None and outer != os.readlink("/proc/self/ns/net")


def set_rate(rate: float | None) -> None:
    """Give each of two ranks `rate` bytes/s. Both directions share one queue, of twice that."""
    if not is_private():
        raise SystemExit("This is the machine's own network. Start the script without torchrun.")
    queue = f"{_BUCKET} {2 * 8 * rate:.0f}bit" if rate else "pfifo limit 10000"
    subprocess.run(f"tc qdisc replace dev lo root {queue}".split(), check=True)
