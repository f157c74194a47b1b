"""Two hosts for the tests: network namespaces joined by a cable, or else loopback."""

import ctypes
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

from environment import ROOT, comfyui_dir

SECRET = "a secret of the tests alone"
_CLONE_NEWNET = 0x40000000


def _ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True)


class Network:
    """Owns the two namespaces and their cable, from pytest's process, until `close`."""

    def __init__(self):
        self.host, self.worker = (f"distri-{os.getpid()}-{side}" for side in ("host", "worker"))
        self.address, self.is_real = "192.0.2.1", True
        try:
            for space in (self.host, self.worker):
                _ip("netns", "add", space)
            ends = ("cable", "type", "veth", "peer", "cable", "netns", self.worker)
            _ip("-n", self.host, "link", "add", *ends)
            for number, space in enumerate((self.host, self.worker), 1):
                _ip("-n", space, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
                for device in ("lo", "cable"):
                    _ip("-n", space, "link", "set", device, "up")
        except (OSError, subprocess.CalledProcessError):
            self.close()
            self.address, self.is_real = "127.0.0.1", False

    def close(self):
        for space in (self.host, self.worker):
            if os.path.exists(f"/run/netns/{space}"):
                _ip("netns", "delete", space)

    @contextmanager
    def inside(self, space):
        """Enter a namespace, with this thread and the processes that it starts."""
        if not self.is_real:
            yield
            return
        enter = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{space}") as there:
            assert enter(there.fileno(), _CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert enter(home.fileno(), _CLONE_NEWNET) == 0

    @contextmanager
    def cut(self, agent):
        """Cut the link without a word to either end, as a pulled cable does."""
        if self.is_real:
            _ip("-n", self.worker, "link", "set", "cable", "down")
        else:
            agent.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            if self.is_real:
                _ip("-n", self.worker, "link", "set", "cable", "up")
            else:
                agent.send_signal(signal.SIGCONT)

    @contextmanager
    def agent(self, port, models, name="attic", secret=SECRET, pack=ROOT, devices="cpu,cpu"):
        """Run a `distri worker`. Its output is in `models.parent / f"{name}.log"`."""
        command = [sys.executable, "-m", "parallel_core", "worker", f"{self.address}:{port}"]
        command += ["--comfyui", comfyui_dir(), "--models", models, "--devices", devices]
        with self.inside(self.worker), (models.parent / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [*command, "--name", name],
                cwd=pack,
                env=os.environ | {"DISTRI_SECRET": secret},
                stdout=log,
                stderr=log,
            )
        try:
            yield process
        finally:
            process.kill()
            process.wait()
