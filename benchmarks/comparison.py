"""The gain that Compare with one card finds in a real ComfyUI, beside run.py's for the same work.

Both run on the CPU, under the same conditions: one thread for stock ComfyUI and one for each
worker, and for all of them torch's attention and a heap that keeps freed memory.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from comfy_server import ComfyServer, Graph, PromptFailed
from families import FAMILIES

_HELPER = Path(__file__).with_name("comparison_nodes.py")
_FILE = "random.safetensors"
_HEAP = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(1 << 30))
_SEQUENCE, _WHOLE = "DistriSetSequenceParallel", {"micro_batches": 1}
# Each plan is written as run.py takes it, and comes with the node that makes the same one.
_NODES: dict[str, tuple[str, dict[str, object]]] = {
    "ulysses=2": (_SEQUENCE, {"ulysses_degree": 2, "ring_degree": 1, **_WHOLE}),
    "ring=2": (_SEQUENCE, {"ulysses_degree": 1, "ring_degree": 2, **_WHOLE}),
    "tp=2": ("DistriSetTPDegree", {"degree": 2, **_WHOLE}),
    "cfg=2": ("DistriSetCFGParallel", {"enabled": True}),
    "patch=2,patch_mode=sync": (
        "DistriSetPatchParallel",
        {"degree": 2, "mode": "sync", "warmup_steps": 0},
    ),
}
_PLANS = {
    "flux-small": ["ulysses=2", "ring=2", "tp=2"],
    "sd15-small": ["cfg=2", "patch=2,patch_mode=sync"],
}
_SIZES = {"flux-small": 768, "sd15-small": 384}


def workflow(user: argparse.Namespace, plan: str) -> Graph:
    graph, family, (node, inputs) = Graph(), FAMILIES[user.model], _NODES[plan]
    model = graph.add("UNETLoader", unet_name=_FILE, weight_dtype="default")
    sizes = {"tokens": family.tokens, "width": family.context_width, "pooled": family.pooled_width}
    prompt = graph.add("RandomPrompt", **sizes)
    samples = graph.add(
        "KSampler",
        model=graph.add(node, model=model, **inputs),
        **{"positive": prompt, "negative": prompt},
        latent_image=graph.add("EmptyLatentImage", width=user.size, height=user.size, batch_size=1),
        **{"seed": 0, "steps": 8, "cfg": 3.0 if family.guided else 1.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "normal"},
    )
    graph.add("SaveLatent", samples=samples, filename_prefix="latent")
    return graph


def by_comparison(server: ComfyServer) -> dict[str, Any]:
    """Press the button, and return the result."""
    comparison = server.request("/distri/compare", {})["comparison"]
    while comparison["state"] in ("queued", "running"):
        time.sleep(1)  # The panel asks about as often, and each answer takes CPU from a worker.
        comparison = server.request("/distri/status")["comparison"]
    if comparison["state"] != "finished":
        raise SystemExit(f"The comparison has {comparison['state']}: {comparison['message']}")
    return comparison["result"]


def by_benchmark(user: argparse.Namespace, plan: str) -> tuple[float, float]:
    """Return the seconds of a call under the plan, and those in stock ComfyUI."""
    command = [sys.executable, str(Path(__file__).with_name("run.py")), "--cpu", "--measured-only"]
    command += ["--same-attention", f"--model={user.model}", f"--size={user.size}"]
    command += [f"--plan={plan}", f"--repeats={user.repeats}"]
    printed = subprocess.check_output(command, env=os.environ | _HEAP, text=True)
    if not (found := re.search(r"measured +(\S+) ms against stock's (\S+) ms", printed)):
        raise SystemExit(f"run.py has measured nothing:\n{printed}")
    return float(found[1]) / 1e3, float(found[2]) / 1e3


def compare(server: ComfyServer, user: argparse.Namespace, plan: str) -> None:
    """The two take their turns one right after the other, to share any drift."""
    server.run(workflow(user, plan))
    results = [by_comparison(server) for _ in range(user.presses)]
    print(f"\n{results[0]['plan']}", flush=True)
    for result in results:
        seconds = result["seconds_per_step"]
        print(f"  measured    the comparison: {_ratio(seconds['plan'], seconds['stock'])}")
    ours, stock = by_benchmark(user, plan)
    print(f"  measured    run.py: {_ratio(ours, stock)}")
    gaps = [result["gain"] / (stock / ours) - 1 for result in results]
    print(
        f"  measured    the comparison's gain differs by {statistics.median(gaps):+.1%}, "
        f"and at most by {max(map(abs, gaps)):.1%}",
        flush=True,
    )


def _ratio(ours: float, stock: float) -> str:
    return f"{ours * 1e3:.1f} ms against stock's {stock * 1e3:.1f} ms: {stock / ours:.2f} times"


def main(user: argparse.Namespace, base: Path) -> None:
    import random_models

    random_models.write_model_quickly(base / "models" / "diffusion_models" / _FILE, user.model)
    # Workers divide the server's threads among them, and each gets at least one.
    variables = os.environ | _HEAP | {"OMP_NUM_THREADS": "1"}
    flags = ["--cpu", "--use-pytorch-cross-attention"]
    print(f"{user.model} at {user.size}, a thread for stock ComfyUI and for each of two workers")
    with ComfyServer(base, flags, [_HELPER], environment=variables) as server:
        for plan in user.plan:
            compare(server, user, plan)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="flux-small", choices=_PLANS)
    add("--size", type=int, help="in pixels (default: 768 for Flux, else 384)")
    add("--plan", nargs="+", choices=_NODES, metavar="PLAN", help=f"of: {' '.join(_NODES)}")
    add("--presses", type=int, default=2, help="of the button, for each plan")
    add("--repeats", type=int, default=7, help="of run.py's calls")
    arguments = parser.parse_args()
    if min(arguments.presses, arguments.repeats) < 1:
        parser.error("--presses and --repeats must be above zero")
    arguments.size = arguments.size or _SIZES[arguments.model]
    arguments.plan = arguments.plan or _PLANS[arguments.model]
    environment.enter()
    with tempfile.TemporaryDirectory(dir=environment.CACHE, ignore_cleanup_errors=True) as scratch:
        try:
            main(arguments, Path(scratch))
        except PromptFailed as error:
            raise SystemExit(f"The workflow failed in {error}") from None
