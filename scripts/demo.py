"""Makes the same pictures unsplit and on two workers, in a real ComfyUI, and compares them."""

import argparse
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import environment
from comfy_server import ComfyServer, Graph, PromptFailed, link

if TYPE_CHECKING:
    from numpy import ndarray  # It is there only once the environment has been entered.

TRAINED_MODEL = "google/ddpm-cifar10-32"
HELPER_NODES = Path(__file__).with_name("demo_nodes")
_NAME = "diffusers/ddpm-cifar10-32"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, metavar="FILE", help=f"SD or SDXL, in place of {TRAINED_MODEL}")
    add("--prompt", default="a lighthouse on a cliff at dawn", help="with --checkpoint")
    add("--size", type=int, help="in pixels, with --checkpoint (default: 512, or 1024 for SDXL)")
    add("--mode", default="displaced", choices=["displaced", "sync", "distrifusion"])
    add("--steps", type=int, help="default: 50, or 20 with --checkpoint")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path("demo.png"))
    arguments = parser.parse_args()
    if arguments.checkpoint and not arguments.checkpoint.is_file():
        parser.error(f"there is no file {arguments.checkpoint}")
    if not arguments.output.parent.is_dir():
        parser.error(f"there is no folder {arguments.output.parent} for --output")
    if not arguments.checkpoint and (
        arguments.size or arguments.prompt != parser.get_default("prompt")
    ):
        parser.error(f"--size and --prompt need --checkpoint: {TRAINED_MODEL} takes neither")
    return arguments


def install_trained_model(server: ComfyServer) -> None:
    from huggingface_hub import snapshot_download

    folder = snapshot_download(TRAINED_MODEL, allow_patterns=["*.json", "*.safetensors"])
    link(Path(folder), server.base / "models" / _NAME)


def trained_workflow(degree: int, mode: str, steps: int, seed: int) -> Graph:
    """Stock ComfyUI cannot open this model, so its unsplit form is degree 1."""
    graph = Graph()
    model = graph.add("DistriLoadModel", model_name=_NAME, weight_dtype="default")
    prompt = graph.add("DistriDemoInputs", size=32, count=4)
    latent = graph.add(
        "DistriPatchParallelSampler",
        **{"model": model, "positive": prompt, "negative": prompt, "latent_image": [prompt[0], 1]},
        **{"seed": seed, "steps": steps, "cfg": 1.0, "denoise": 1.0},
        **{"sampler_name": "ddim", "scheduler": "ddim_uniform"},
        **{"degree": degree, "mode": mode, "warmup_steps": 4},
    )
    graph.add("PreviewImage", images=graph.add("DistriDemoDecode", samples=latent))
    return graph


def checkpoint_workflow(user: argparse.Namespace, degree: int, steps: int, seed: int) -> Graph:
    """At degree 1 this is the stock loader and KSampler."""
    graph, name, split = Graph(), user.checkpoint.name, {}
    if degree == 1:
        model = graph.add("CheckpointLoaderSimple", ckpt_name=name)
    else:
        model = graph.add(
            "DistriLoadModel", model_name=f"checkpoints/{name}", weight_dtype="default"
        )
        split = {"degree": degree, "mode": user.mode, "warmup_steps": 4}
    clip, vae = [model[0], 1], [model[0], 2]
    size = user.size or (1024 if _is_sdxl(user.checkpoint) else 512)
    latent = graph.add(
        "DistriPatchParallelSampler" if split else "KSampler",
        model=model,
        positive=graph.add("CLIPTextEncode", clip=clip, text=user.prompt),
        negative=graph.add("CLIPTextEncode", clip=clip, text=""),
        latent_image=graph.add("EmptyLatentImage", width=size, height=size, batch_size=1),
        **{"seed": seed, "steps": steps, "cfg": 7.0, "denoise": 1.0},
        **{"sampler_name": "euler", "scheduler": "normal"},
        **split,
    )
    graph.add("PreviewImage", images=graph.add("VAEDecode", samples=latent, vae=vae))
    return graph


def _is_sdxl(checkpoint: Path) -> bool:
    with checkpoint.open("rb") as file:
        return b"label_emb" in file.read(1 << 22)  # Both formats begin with the tensors' names.


def pictures(server: ComfyServer, result: dict[str, list[dict[str, str]]]) -> "ndarray":
    """Return the pictures of a result as `[count, height, width, 3]`, from 0 to 255."""
    import numpy as np
    from PIL import Image

    return np.stack([np.array(Image.open(server.output_path(entry))) for entry in result["images"]])


def psnr(first: "ndarray", second: "ndarray") -> "ndarray":
    """Return the PSNR of each picture, in dB."""
    import numpy as np

    with np.errstate(divide="ignore"):
        return 10 * np.log10(255**2 / np.square(first.astype(float) - second).mean(axis=(1, 2, 3)))


def save_side_by_side(unsplit: "ndarray", split: "ndarray", path: Path) -> None:
    import numpy as np
    from PIL import Image, ImageDraw

    rows = np.concatenate(np.concatenate([unsplit, split], axis=2))
    zoom = max(192 // unsplit.shape[2], 1)
    rows = np.pad(rows.repeat(zoom, 0).repeat(zoom, 1), ((20, 0), (0, 0), (0, 0)))
    sheet = Image.fromarray(rows)
    for column, label in enumerate(["unsplit", "two workers"]):
        ImageDraw.Draw(sheet).text((column * sheet.width // 2 + 6, 4), label, fill="white")
    sheet.save(path, format="PNG")


def main() -> None:
    user = parse_arguments()
    environment.enter()
    import torch

    on_gpus = torch.cuda.device_count() >= 2
    steps = user.steps or (20 if user.checkpoint else 50)

    def workflow(degree: int, steps: int, seed: int) -> Graph:
        if user.checkpoint:
            return checkpoint_workflow(user, degree, steps, seed)
        return trained_workflow(degree, user.mode, steps, seed)

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        server = ComfyServer(Path(base), [] if on_gpus else ["--cpu"], [HELPER_NODES])
        if user.checkpoint:
            link(user.checkpoint, server.base / "models" / "checkpoints" / user.checkpoint.name)
        else:
            install_trained_model(server)
        print(f"Starting ComfyUI on {'two GPUs' if on_gpus else 'the CPU'}.", flush=True)
        images = []
        with server:
            for degree, label in ((1, "unsplit"), (2, f"two workers, {user.mode}")):
                # A first run loads the model and, on GPUs, captures its graphs.
                first = server.run(workflow(degree, min(steps, 8 if on_gpus else 1), user.seed + 1))
                result = server.run(workflow(degree, steps, user.seed))
                images.append(pictures(server, result))
                print(
                    f"{label}: {result['seconds']:.1f} s for {steps} steps "
                    f"(measured, after {first['seconds']:.1f} s of start-up)",
                    flush=True,
                )
    quality = psnr(*images)
    print(
        f"PSNR, split against unsplit: mean {quality.mean():.1f} dB, worst {quality.min():.1f} dB"
    )
    if not on_gpus:
        print("Both runs had all the CPU's cores to share, so expect no speed-up here.")
    save_side_by_side(images[0], images[1], user.output)
    print(f"Wrote {user.output}")


if __name__ == "__main__":
    try:
        main()
    except PromptFailed as error:
        raise SystemExit(f"The workflow failed in {error}") from None
