"""A rank's time and peak memory against stock's, at one size and at ten times its tokens.

Each rank and stock have one CPU thread, torch's attention and the same malloc settings. It needs
Linux with glibc.
"""

# ruff: noqa: E402  The environment and ComfyUI come before the imports that need them.

import argparse
import ctypes
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

environment.enter()
import torch

import random_models

random_models.import_comfy(use_pytorch_cross_attention=True)
import comfy.model_management
import comfy.sd
from comfy.model_patcher import ModelPatcher

from activations import ram_growth
from families import FAMILIES
from parallel_core import Plan
from parallel_core.comfyui.source import Source
from parallel_core.hardware.memory import return_freed_ram
from report import parse_plan, parse_size
from workload import Call, Case, pack_host, sampler_calls, seconds, through_workers

SESSION = pack_host().session
# These are the numbers by which malloc.h knows the two options.
_MALLOC = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}


def keep_freed_blocks(below: int) -> None:
    """Have glibc keep freed blocks below that size, here and in workers that start from now on."""
    SESSION.close()
    for name, option in _MALLOC.items():
        os.environ[name] = str(below)
        ctypes.CDLL(None).mallopt(option, below)


@contextmanager
def on_workers(source: Source, plan: Plan, case: Case) -> Iterator[Call]:
    gc.collect()  # Otherwise the last model might be freed while this one is measured.
    torch.set_num_threads(plan.world_size)  # The workers divide the host's threads.
    with through_workers(source, plan, case) as call:
        torch.set_num_threads(1)
        yield call


def growth(call: Call, pids: list[int], calls: int = 1) -> int:
    return_freed_ram()
    with ram_growth(pids) as peaks:
        for _ in range(calls):
            call()
    return max(peaks.values())


def rank_bytes(source: Source, plan: Plan, case: Case) -> tuple[int, int]:
    """Return the weights and the peak above them. A second call shows the stale buffers."""
    with on_workers(source, plan, case) as call:
        weights = max(used["held"] for used in SESSION.memory.values())
        return weights, growth(call, SESSION.pids, 2 if plan.patch > 1 else 1)


def times(stock: ModelPatcher, source: Source, plan: Plan, case: Case, repeats: int) -> list[float]:
    with on_workers(source, plan, case) as call:
        whole = sampler_calls(stock, case)
        if plan.patch > 1:
            call()  # The first step is exact, and is not timed.
        pairs = [(seconds(whole), seconds(call)) for _ in range(repeats)]
    return [median(column) for column in zip(*pairs, strict=True)]


def main(user: argparse.Namespace, folder: Path) -> None:
    family, plans = FAMILIES[user.model], {text: parse_plan(text) for text in user.plan}
    *frames, height, width = parse_size(user.size, family)
    usual = Case(family, (*frames, height, width))
    large = Case(family, (*frames, *(2 * round(n * 10**0.5 / 2) for n in (height, width))))
    path = random_models.write_model_quickly(
        folder / "diffusion_models" / "random.safetensors", user.model
    )
    source, stock = Source("diffusion_models", str(path)), comfy.sd.load_diffusion_model(str(path))
    comfy.model_management.load_models_gpu([stock])
    weights = sum(weight.nbytes for weight in stock.model.diffusion_model.parameters())
    print(f"{user.model}, one denoiser call; medians of {user.repeats}", flush=True)

    keep_freed_blocks(1 << 16)  # Private RAM then follows the tensors that are alive.
    torch.set_num_threads(1)
    sampler_calls(stock, usual)()  # Libraries set themselves up in a first call.
    whole = [growth(sampler_calls(stock, work), [os.getpid()]) for work in (usual, large)]
    rank_bytes(source, next(iter(plans.values())), usual)
    ranks = {t: [rank_bytes(source, p, work) for work in (usual, large)] for t, p in plans.items()}
    keep_freed_blocks(1 << 30)  # CPU workers have this setting.
    for text, plan in plans.items():
        for work, alone, (held, peak) in zip((usual, large), whole, ranks[text], strict=True):
            theirs, ours = times(stock, source, plan, work, user.repeats)
            tokens = work.size[-2] * work.size[-1] / (height * width)
            print(
                f"\n{text}, {8 * work.size[-1]}x{8 * work.size[-2]}: {tokens:.1f} times the tokens",
                f"  measured    {ours:.2f} s against stock's {theirs:.2f} s: {ours / theirs:.0%}",
                f"  measured    peak of the largest rank {_share(held + peak, weights + alone)}",
                f"  measured    without the weights {_share(peak, alone)}",
                sep="\n",
                flush=True,
            )


def _share(ours: int, stock: int) -> str:
    return f"{ours / 1e6:.0f} MB against stock's {stock / 1e6:.0f} MB: {ours / stock:.0%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="flux-small", choices=FAMILIES, metavar="FAMILY")
    parser.add_argument("--size", default="384", help="the smaller one, as 384 or 256x256x9")
    parser.add_argument("--plan", nargs="+", default=["ulysses=2"])
    parser.add_argument("--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory(dir=environment.CACHE) as scratch, torch.inference_mode():
        try:
            main(parser.parse_args(), Path(scratch))
        except ValueError as error:
            raise SystemExit(str(error)) from None
        finally:
            SESSION.close()
