"""What each codec does to a trained UNet's pictures, on two CPU ranks under patch parallel."""

import argparse
import os
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment
import two_ranks
from demo import TRAINED_MODEL


class Quality(NamedTuple):
    psnr: list[float]  # This has each picture's, in dB against the unsplit one.
    share_of_bytes: float  # After the first step, keys and values take this much of 16 bits.


def measure(names: Sequence[str], steps: int, pictures: int) -> dict[str, Quality]:
    """Sample by DDIM, unsplit and then with each codec. Call this on both ranks."""
    import torch
    from diffusers import DDIMScheduler, UNet2DModel

    from parallel_core import Plan, parallelize
    from parallel_core.library.forward import SplitForward

    unet = UNet2DModel.from_pretrained(TRAINED_MODEL)
    scheduler = DDIMScheduler.from_pretrained(TRAINED_MODEL)
    scheduler.set_timesteps(steps)
    noise = torch.randn(pictures, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    values: list[int] = []  # The bands are equal, so a rank receives as many as it computes.
    for name, layer in unet.named_modules():
        if name.endswith(("to_k", "to_v")):
            layer.register_forward_hook(lambda _, __, output: values.append(output.numel()))

    @torch.no_grad()
    def sample(count: int) -> torch.Tensor:
        x = noise
        for timestep in scheduler.timesteps[:count]:
            values.clear()
            x = scheduler.step(unet(x, timestep).sample, timestep, x).prev_sample
        return x.clamp(-1, 1)

    def sample_in_bands(compression: str, count: int) -> tuple[torch.Tensor, int]:
        """Return the pictures, and the bytes that this rank has received in the last step."""
        parallelize(unet, Plan(patch=2, patch_mode="sync", compression=compression))
        result, split = sample(count), SplitForward.of(unet)
        assert split
        return result, split._engine.last_call()["traffic"]["blocking_bytes"]

    whole, found = sample(steps), {}
    # Halos, norm statistics and the output travel as they are.
    other_bytes = sample_in_bands("none", 1)[1] - sum(values) * noise.itemsize
    for name in names:
        result, nbytes = sample_in_bands(name, steps)
        psnr = 10 * torch.log10(2**2 / (result - whole).square().mean((1, 2, 3)))
        found[name] = Quality(psnr.tolist(), (nbytes - other_bytes) / (2 * sum(values)))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--pictures", type=int, default=4)
    user = parser.parse_args()
    if user.steps < 2 or user.pictures < 1:
        parser.error("use two steps or more, and one picture or more")
    if "RANK" not in os.environ:
        environment.enter()
        return two_ranks.launch(sys.argv, "shm", is_slowed=False)
    sys.path.insert(0, str(environment.ROOT))
    two_ranks.join("shm")
    found = measure(["8bit", "4bit", "residual"], user.steps, user.pictures)
    for name, (psnr, share) in found.items() if os.environ["RANK"] == "0" else ():
        print(
            f"{name:9} measured: mean {statistics.mean(psnr):.1f} dB, worst {min(psnr):.1f} dB; "
            f"counted: {share:.3f} of the keys' and values' bytes in 16 bits"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
