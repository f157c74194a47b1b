"""The wait for the first step, in two real ComfyUI servers on the CPU: stock's and ours.

Cold, it is the first prompt of a fresh server, up to its picture. Warm, it is a run with another
seed, from the start of KSampler to the start of the first denoiser call: for stock at its forward,
and for us as a worker takes up the request.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
from comfy_server import ComfyServer, Graph, PromptFailed, link
from families import FAMILIES

_HELPER = Path(__file__).with_name("first_step_nodes.py")
_MODELS = ("sdxl-small", "flux-deep", "sd15-small", "flux-small", "sd15")
_FILE = "random.safetensors"


def workflow(name: str, side: str, user: argparse.Namespace, seed: int) -> Graph:
    """Build the workflow of one run. Only the first run, which has seed 0, is decoded."""
    graph, family = Graph(), FAMILIES[name]
    if side == "ours" and not user.stock_loader:
        file = f"diffusion_models/{_FILE}"
        model = loaded = graph.add("DistriLoadModel", model_name=file, weight_dtype="default")
    else:
        model = loaded = graph.add("UNETLoader", unet_name=_FILE, weight_dtype="default")
    if side == "ours" and family.is_unet:
        split = {"degree": 2, "mode": "sync", "warmup_steps": 4}
        model = graph.add("DistriSetPatchParallel", model=model, **split)
    elif side == "ours":
        model = graph.add("DistriSetSequenceParallel", model=model, ulysses_degree=2, ring_degree=1)
    sizes = {"tokens": family.tokens, "width": family.context_width, "pooled": family.pooled_width}
    prompt = graph.add("StandInEncoder", after=loaded, seconds=user.encoder, **sizes)
    samples = graph.add(
        "KSampler",
        **{"model": model, "positive": prompt, "negative": prompt},
        latent_image=graph.add("EmptyLatentImage", width=user.size, height=user.size, batch_size=1),
        **{"seed": seed, "steps": 1, "cfg": 3.0 if family.guided else 1.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "normal"},
    )
    graph.add("FirstStepDelay", samples=samples)
    if seed == 0:
        vae = graph.add("VAELoader", vae_name=_FILE)
        graph.add("PreviewImage", images=graph.add("VAEDecode", samples=samples, vae=vae))
    return graph


def compare(name: str, user: argparse.Namespace, folder: Path, stack: ExitStack) -> None:
    import random_models

    files = [
        random_models.write_model_quickly(folder / "diffusion_models" / _FILE, name),
        random_models.write_vae(folder / "vae" / _FILE, "sd" if FAMILIES[name].is_unet else "flux"),
    ]
    modules = len(list(random_models.build(name).modules()))
    print(f"\n{name} ({modules} modules) at {user.size}, one step; ours on two workers", flush=True)
    # Each side has a server, as ComfyUI forgets the nodes that are not in its latest prompt.
    servers, cold = {}, {}
    for side in ("stock", "ours"):
        server = ComfyServer(folder / side, ["--cpu", "--use-pytorch-cross-attention"], [_HELPER])
        for file in files:
            link(file, server.base / "models" / file.relative_to(folder))
        servers[side] = stack.enter_context(server)
        cold[side] = server.run(workflow(name, side, user, 0))["seconds"]
    print(
        f"  measured    cold, to the first picture with {user.encoder:g} s of text encoder: "
        f"{cold['ours']:.1f} s against stock's {cold['stock']:.1f} s",
        flush=True,
    )
    delays: dict[str, list[float]] = {side: [] for side in servers}
    for seed in range(1, user.repeats + 1):
        for side, server in servers.items():
            delays[side].append(1e3 * server.run(workflow(name, side, user, seed))["delay"][0])
    for label, pick in (("second run", lambda row: row[0]), (f"median of {user.repeats}", median)):
        stock, ours = map(pick, delays.values())
        print(
            f"  measured    warm, to the first denoiser call, {label}: "
            f"{ours:.1f} ms against stock's {stock:.1f} ms: {ours - stock:+.1f} ms"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", default=_MODELS[:2], choices=_MODELS)
    add("--size", type=int, default=128, help="in pixels")
    add("--encoder", type=float, default=0, metavar="SECONDS", help="that the text encoder takes")
    add("--stock-loader", action="store_true", help="for ours too, in place of Distri Load Model")
    add("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.repeats < 1 or arguments.encoder < 0:
        parser.error("--repeats must be above zero, and --encoder not below")
    environment.enter()
    for family_name in arguments.model:
        with tempfile.TemporaryDirectory(dir=environment.CACHE) as scratch, ExitStack() as running:
            try:
                compare(family_name, arguments, Path(scratch), running)
            except PromptFailed as error:
                raise SystemExit(f"The workflow failed in {error}") from None
