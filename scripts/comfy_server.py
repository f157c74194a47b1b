"""A real, headless ComfyUI with this pack, driven through its HTTP API."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from environment import ROOT, comfyui_dir

_MODEL_FOLDERS = ("checkpoints", "diffusion_models", "diffusers", "loras")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # Loopback needs no proxy.


NodeLink = list[str | int]  # It holds a node's id, and the index of one of its outputs.


class PromptFailed(Exception):
    """ComfyUI refused a prompt, or one of its nodes raised or was interrupted."""

    def __init__(self, node_type: str, message: str) -> None:
        super().__init__(f"{node_type}: {message}")
        self.node_type = node_type


class Graph:
    """A workflow in the API's format."""

    def __init__(self) -> None:
        self.nodes: dict[str, Any] = {}

    def add(self, class_type: str, /, **inputs: object) -> NodeLink:
        """Add a node, and return a link to the node's first output."""
        node = str(len(self.nodes) + 1)
        self.nodes[node] = {"class_type": class_type, "inputs": inputs}
        return [node, 0]


def link(source: Path, target: Path) -> None:
    """Make a symbolic link, or a copy where links take a privilege, as on Windows."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(OSError):
        target.symlink_to(source.resolve(), target_is_directory=source.is_dir())
    if target.exists():  # Wine reports success, and makes no link.
        return
    if source.is_dir():
        shutil.copytree(source, target, ignore=shutil.ignore_patterns(".*"))
    else:
        shutil.copy(source, target)


class ComfyServer:
    """A ComfyUI in a child process, which runs within a `with` block.

    It keeps all its files under `base`, and has the pack and the `helpers` as its custom nodes.
    """

    def __init__(
        self,
        base: Path,
        flags: Sequence[str],
        helpers: Sequence[Path] = (),
        pack_name: str = "ComfyUI-Distri",
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.base = base
        for folder in _MODEL_FOLDERS:
            (base / "models" / folder).mkdir(parents=True, exist_ok=True)
        link(ROOT, base / "custom_nodes" / pack_name)
        for helper in helpers:
            link(helper, base / "custom_nodes" / helper.name)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._command = [
            *(sys.executable, str(comfyui_dir() / "main.py"), *flags, "--disable-api-nodes"),
            *("--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)),
            *("--database-url", "sqlite:///:memory:"),
        ]
        self._environment = environment

    def __enter__(self) -> "ComfyServer":
        with (self.base / "server.log").open("wb") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self.base, env=self._environment
            )
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("/queue")
                return self
            except OSError:
                time.sleep(0.2)
        self.__exit__()
        raise RuntimeError(f"ComfyUI did not start:\n{self.log()[-4000:]}")

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()

    def log(self) -> str:
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, path: str, body: object = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        with _OPENER.open(request, timeout=120) as response:
            text = response.read()
            return json.loads(text) if "json" in response.headers.get_content_type() else text

    def submit(self, graph: Graph) -> str:
        try:
            return self.request("/prompt", {"prompt": graph.nodes})["prompt_id"]
        except urllib.error.HTTPError as error:
            answer = json.loads(error.read())
            for node in answer["node_errors"].values():
                raise PromptFailed(node["class_type"], node["errors"][0]["details"]) from None
            raise PromptFailed("prompt", str(answer["error"])) from None

    def interrupt(self, prompt_id: str) -> None:
        """Cancel the prompt once it runs. ComfyUI forgets a cancel that comes earlier."""
        while any(prompt_id in entry for entry in self.request("/queue")["queue_pending"]):
            time.sleep(0.03)
        time.sleep(0.1)
        self.request("/interrupt", {})

    def wait(self, prompt_id: str, timeout: float = 3600) -> dict[str, Any]:
        """Return what the output nodes gave, merged, and the `seconds` that the server took."""
        deadline = time.monotonic() + timeout
        while not (record := self.request(f"/history/{prompt_id}").get(prompt_id)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"No result in {timeout} s:\n{self.log()[-4000:]}")
            time.sleep(0.03)
        events = dict(record["status"]["messages"])
        if error := events.get("execution_error"):
            raise PromptFailed(error["node_type"], error["exception_message"])
        if stop := events.get("execution_interrupted"):
            raise PromptFailed(stop["node_type"], "interrupted")
        start, end = (events[f"execution_{name}"]["timestamp"] for name in ("start", "success"))
        merged = {key: value for node in record["outputs"].values() for key, value in node.items()}
        if saved := [e for node in record["outputs"].values() for e in node.get("latents", ())]:
            merged["latents"] = saved  # Video and audio are saved by a node each.
        return merged | {"seconds": (end - start) / 1000}

    def run(self, graph: Graph, timeout: float = 3600) -> dict[str, Any]:
        return self.wait(self.submit(graph), timeout)

    def output_path(self, entry: dict[str, str]) -> Path:
        return self.base / entry["type"] / entry["subfolder"] / entry["filename"]
