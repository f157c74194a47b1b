"""The time and peak memory of Parallel VAE Decode, against stock ComfyUI's decode."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment


def main(user: argparse.Namespace) -> None:
    import torch

    import random_models
    from activations import ram_growth
    from parallel_core.runtime.protocol import Requests, request
    from workload import pack_host, pack_module, seconds

    on_gpu = torch.cuda.is_available()
    random_models.import_comfy("cuda" if on_gpu else "cpu", use_pytorch_cross_attention=True)
    import comfy.sd
    import comfy.utils

    with tempfile.TemporaryDirectory() as folder:
        path = random_models.write_vae(Path(folder, "vae.safetensors"), user.vae, wan_width=96)
        vae = comfy.sd.VAE(sd=comfy.utils.load_torch_file(str(path)))
    latent = torch.randn(1, vae.latent_channels, *user.latent)
    node = pack_module("nodes.vae_decode").DistriVAEDecode()
    session = pack_host().session
    weights = sum(weight.nbytes for weight in vae.first_stage_model.decoder.parameters())
    pictures: list[torch.Tensor] = []

    def ours(samples: torch.Tensor) -> None:
        pictures.append(node.decode({"samples": samples}, vae, user.degree)[0])

    with torch.inference_mode():
        small = latent[..., : user.degree, :2]
        vae.decode(small)
        ours(small)
        torch.set_num_threads(1)
        with ram_growth([os.getpid()]) as stock_ram:
            stock = seconds(lambda: pictures.append(vae.decode(latent)))
        torch.set_num_threads(user.degree)  # The workers divide the host's threads.
        with ram_growth(session.pids) as ram:
            split = seconds(lambda: ours(latent))
    if on_gpu:
        memory = request(Requests.memory, model=None)
        reports = session.worker_group.pool.ask(dict.fromkeys(range(user.degree), memory))
        peaks = [used["peak"] for used in reports.values()]
        whole = torch.cuda.max_memory_allocated()
    else:
        peaks, whole = [weights + own for own in ram.values()], weights + max(stock_ram.values())
    session.close()
    error = (pictures[-1] - pictures[-2].reshape(pictures[-1].shape)).abs().max()
    print(f"measured  {split:.2f} s against stock's {stock:.2f} s; pixels differ by {error:.1e}")
    shares = ", ".join(f"{peak / whole:.0%}" for peak in peaks)
    print(f"measured  peak memory with the weights, by rank: {shares} of {whole / 1e9:.2f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vae", default="sd", choices=["sd", "flux", "hunyuan", "wan", "wan22"])
    parser.add_argument("--latent", nargs="+", type=int, default=[128, 128], help="[T] H W")
    parser.add_argument("--degree", type=int, default=2)
    arguments = parser.parse_args()
    environment.enter()
    main(arguments)
