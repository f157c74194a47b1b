"""Records a release's public interface and files into `tests/releases/NAME`, by running it.

git worktree add ../release TAG
python tests/record_release.py ../release NAME
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment


def compact_template(template):
    """Keep what decides how a saved workflow opens, and drop its layout and its notes."""
    nodes = {
        str(node["id"]): {
            "type": node["type"],
            "inputs": {slot["name"]: slot["link"] for slot in node["inputs"]},
            "widgets_values": node["widgets_values"],
        }
        for node in template["nodes"]
        if node["type"] != "MarkdownNote"
    }
    return {"nodes": nodes, "links": template["links"]}


def workflows_of(checkout):
    def read(path):
        return json.loads(path.read_text(encoding="utf-8"))

    return {
        path.stem: {
            "ui": compact_template(read(path)),
            "api": read(path.parent / "api" / path.name),
        }
        for path in sorted(checkout.glob("workflows/*.json"))
    }


def documented_part(described, checkout):
    """Keep only the commands that the release's README or docs name. The others are private."""
    pages = [checkout / "README.md", *checkout.glob("docs/*.md")]
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    commands = {name: flags for name, flags in described["commands"].items() if name in text}
    return described | {"commands": commands}


def measurements_of(server):
    """Return the server's `measured.json`, with placeholders for what names this machine."""
    facts = server.request("/testing/server")["machine"]
    placeholders = {value: f"{{{name}}}" for name, value in facts.items()}
    file = server.base / "user" / "distri" / "measured.json"
    return {
        ", ".join(placeholders.get(fact, fact) for fact in key.split(", ")): entry
        for key, entry in json.loads(file.read_text(encoding="utf-8")).items()
    }


def as_text(value, indent=""):
    """Format JSON with each small value on one line, so that the files stay short and diff well."""
    line = json.dumps(value)
    if not isinstance(value, dict) or len(line) < 240:
        return line
    inner = indent + " "
    items = (f"{inner}{json.dumps(key)}: {as_text(item, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(items) + f"\n{indent}}}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of the release")
    parser.add_argument("name", help="the name of the recording, such as the release's version")
    arguments = parser.parse_args()
    checkout = arguments.checkout.resolve()
    if not (checkout / "parallel_core").is_dir():
        parser.error(f"{checkout} is not a checkout of this repository")
    environment.enter()
    # The release's scripts then use this environment, and make none of their own.
    os.environ.update(COMFYUI_DIR=str(environment.comfyui_dir()), DISTRI_CURRENT_ENV="1")
    sys.path.append(str(environment.ROOT))

    from comfy_server import link
    from support import releases
    from support.server import Server
    from support.workflows import auto, devices

    with tempfile.TemporaryDirectory() as base:
        # The server links this checkout only where no pack of that name is installed yet.
        link(checkout, Path(base, "custom_nodes", "released"))
        with Server(Path(base), pack_name="released") as server:
            interface = {"nodes": releases.nodes_of(server), "routes": releases.routes_of(server)}
            one_device = [devices("cpu", shares="1"), auto()]
            server.run(server.graph(releases.WAN, one_device, reports=False))
            measured = measurements_of(server)
    files = {
        "interface": interface | documented_part(releases.python_interface(checkout), checkout),
        "workflows": workflows_of(checkout),
        "measured": measured,
    }
    folder = releases.FOLDER / arguments.name
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / f"{name}.json").write_text(as_text(value) + "\n", encoding="utf-8")
    print(f"Recorded {checkout} in {folder}")


if __name__ == "__main__":
    main()
