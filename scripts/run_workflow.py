"""Runs a workflow in the API's format on a running ComfyUI, and saves what it makes.

    python scripts/run_workflow.py workflows/api/sdxl_patch_parallel.json --set steps=20

It needs only Python, so it can be copied as the start of a client of your own.
"""

import argparse
import json
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any, TypedDict

# ComfyUI is on this machine or in its network, so no proxy is asked.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_WITHOUT_RUN = {
    "cached": "ComfyUI answered from its cache",
    "decoded": "only Parallel VAE Decode used Distri",
    "unused": "no sampler used Distri",
}


class Node(TypedDict):
    class_type: str
    inputs: dict[str, object]


Workflow = dict[str, Node]  # The keys are the nodes' ids.
Outputs = dict[str, dict[str, list[object]]]  # Each node has lists, such as its "images".


def fetch(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _OPENER.open(request, timeout=120) as response:
        return response.read()


def read(path: Path) -> Workflow:
    try:
        nodes = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from None
    entries = nodes.values() if isinstance(nodes, dict) else [None]
    if not all(isinstance(node, dict) and "inputs" in node for node in entries):
        raise SystemExit(
            f"{path} is not in the API's format. Use a file in workflows/api, or Export (API)."
        )
    return nodes


def override(nodes: Workflow, setting: str) -> None:
    """Apply `INPUT=VALUE`, or `NODE.INPUT=VALUE` where several nodes have that input."""
    target, equals, text = setting.partition("=")
    widgets = {
        f"{key}.{name}": (node["inputs"], name)
        for key, node in nodes.items()
        for name, value in node["inputs"].items()
        if not isinstance(value, list)  # A list is a link to another node.
    }
    found = [full for full, (_, name) in widgets.items() if target in (full, name)]
    if len(found) != 1 or not equals:
        choices = ", ".join(found or widgets)
        raise SystemExit(f"--set {setting}: write INPUT=VALUE, with one of {choices}.")
    inputs, name = widgets[found[0]]
    try:
        inputs[name] = text if isinstance(inputs[name], str) else json.loads(text)
    except ValueError:
        example = json.dumps(inputs[name])
        raise SystemExit(f"--set {setting}: {name} takes a value such as {example}.") from None


def queue(server: str, nodes: Workflow) -> tuple[str, str | None]:
    """Return the prompt's id, and an account of any outputs that ComfyUI will leave out."""
    try:
        answer = json.loads(fetch(f"{server}/prompt", {"prompt": nodes}))
    except urllib.error.HTTPError as error:
        if error.code != 400:
            raise
        answer = json.loads(error.read())
    faulty = answer["node_errors"]
    reasons = [
        f"node {key} ({node['class_type']}): {fault['message']}: {fault['details']}"
        for key, node in faulty.items()
        for fault in node["errors"]
    ]
    if "prompt_id" not in answer:
        lines = ["ComfyUI refused the workflow:", *(reasons or [answer["error"]["message"]])]
        raise SystemExit("\n  ".join(lines))
    outputs = sorted({key for node in faulty.values() for key in node["dependent_outputs"]})
    names = ", ".join(f"node {key} ({nodes[key]['class_type']})" for key in outputs)
    lines = [f"ComfyUI refused these outputs, and ran only the others: {names}", *reasons]
    return answer["prompt_id"], "\n  ".join(lines) if faulty else None


def wait(server: str, prompt_id: str) -> Outputs:
    """Wait for the prompt to end, and return its outputs."""
    while prompt_id.encode() in fetch(f"{server}/queue"):
        time.sleep(0.5)
    record = json.loads(fetch(f"{server}/history/{prompt_id}")).get(prompt_id)
    events = dict(record["status"]["messages"]) if record else {}
    if error := events.get("execution_error"):
        node = f"Node {error['node_id']} ({error['node_type']})"
        raise SystemExit(f"{node} failed: {error['exception_message'].strip()}")
    if "execution_success" not in events:
        raise SystemExit("The run was cancelled.")
    return record["outputs"]


def save(server: str, outputs: Outputs, folder: Path) -> None:
    for entries in (entries for node in outputs.values() for entries in node.values()):
        for entry in entries:
            if isinstance(entry, dict) and entry.get("type") == "output":
                content = fetch(f"{server}/view?{urllib.parse.urlencode(entry)}")
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / Path(entry["filename"]).name
                path.write_bytes(content)
                print(f"Saved {path}")


def print_plan(server: str, prompt_id: str) -> None:
    """Tell of this prompt's runs. The status's last run may be an earlier prompt's."""
    status = json.loads(fetch(f"{server}/distri/status"))
    for run in status["runs"]:
        if run["prompt_id"] == prompt_id:
            print("\n".join(account_of(run)))
    last = status["last_prompt"]
    if last and last["prompt_id"] == prompt_id and last["distri"] in _WITHOUT_RUN:
        print(f"Plan: none, as {_WITHOUT_RUN[last['distri']]}")


def account_of(run: dict[str, Any]) -> list[str]:
    """The label tells what this run did, which may be less than its plan allows."""
    remarks, label = [*run["approximations"]], "exact"
    if run["approximations"]:
        label = "approximate"
    elif run["skipped_elsewhere"]:
        label = "exact in the steps that were computed"
    elif not run["exact"]:
        label = "exact in this run, though the plan may approximate"
    if skipped := run["skipped_elsewhere"]:
        remarks.append(
            f"Another node, such as EasyCache, skipped {skipped} of {run['step']} steps."
        )
    plan = f"{run['plan']} on {', '.join(run['devices'])}" if run["devices"] else run["plan"]
    remarks += filter(None, [run["reason"], *run["warnings"]])
    return [f"Plan: {plan} ({label})", *remarks]


def compare(server: str) -> None:
    """Have the last run compared with one card, and print the report."""
    try:
        comparison = json.loads(fetch(f"{server}/distri/compare", {}))["comparison"]
    except urllib.error.HTTPError as error:
        if error.code != 409:
            raise
        raise SystemExit(f"No comparison: {json.loads(error.read())['error']}") from None
    while comparison["state"] in ("queued", "running"):
        time.sleep(0.5)
        comparison = json.loads(fetch(f"{server}/distri/status"))["comparison"]
    if comparison["state"] != "finished":
        raise SystemExit(f"No comparison: {comparison['message'] or 'It was cancelled.'}")
    print("", comparison["report"], "", *comparison["result"]["notes"], sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workflow", type=Path, help="a file such as those in workflows/api")
    parser.add_argument("--server", default="http://127.0.0.1:8188", help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path(), help="the folder to save in")
    parser.add_argument(
        "--set", action="append", default=[], metavar="[NODE.]INPUT=VALUE", help="may be repeated"
    )
    parser.add_argument(
        "--compare", action="store_true", help="then time some steps against one card"
    )
    arguments = parser.parse_args()
    nodes = read(arguments.workflow)
    for setting in arguments.set:
        override(nodes, setting)
    server = ("" if "://" in arguments.server else "http://") + arguments.server.rstrip("/")
    try:
        prompt_id, refused = queue(server, nodes)
        if refused:  # Say so now, since the rest may take long, or fail too.
            print(refused, file=sys.stderr, flush=True)
        save(server, wait(server, prompt_id), arguments.out)
        print_plan(server, prompt_id)
        if arguments.compare:
            compare(server)
    except urllib.error.HTTPError as error:
        raise SystemExit(f"{error.url} answered {error.code} {error.reason}.") from None
    except (urllib.error.URLError, ConnectionError, TimeoutError) as error:
        raise SystemExit(
            f"No answer from {server}: {error}. Start ComfyUI, or give its address with --server."
        ) from None
    except OSError as error:
        raise SystemExit(f"Cannot save in {arguments.out}: {error}") from None
    if refused:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
