"""Our sequence parallelism against diffusers' own Ulysses: one Flux, two CPU ranks, in turns."""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

if TYPE_CHECKING:
    from torch import Tensor

_RANKS, _IMAGE_TOKENS, _TEXT_TOKENS = 2, 2304, 128


def contenders() -> dict[str, Callable[[], tuple["Tensor"]]]:
    import torch
    from diffusers import ContextParallelConfig, FluxTransformer2DModel

    from parallel_core import Plan, parallelize

    torch.manual_seed(0)
    whole = FluxTransformer2DModel(num_layers=2, num_single_layers=4, num_attention_heads=4).eval()
    theirs = copy.deepcopy(whole)
    # diffusers takes it for granted that there is an accelerator.
    torch.accelerator.device_count = lambda: 1
    torch._C._get_accelerator = lambda *_: torch.device("cpu")
    theirs.enable_parallelism(config=ContextParallelConfig(ulysses_degree=_RANKS))
    models = {
        "unsplit": whole,
        "diffusers' Ulysses": theirs,
        "our Ulysses": parallelize(copy.deepcopy(whole), Plan(ulysses=_RANKS)),
        "our ring": parallelize(copy.deepcopy(whole), Plan(ring=_RANKS)),
        "our Ulysses, compiled": parallelize(
            copy.deepcopy(whole), Plan(ulysses=_RANKS, compile=True)
        ),
    }
    inputs = {
        "hidden_states": torch.randn(1, _IMAGE_TOKENS, 64),
        "encoder_hidden_states": torch.randn(1, _TEXT_TOKENS, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": 48 * torch.rand(_IMAGE_TOKENS, 3),
        "txt_ids": torch.zeros(_TEXT_TOKENS, 3),
    }
    return {name: partial(model, **inputs, return_dict=False) for name, model in models.items()}


def run_rank(repeats: int) -> None:
    import torch
    import torch.distributed as dist

    sys.path.append(str(environment.ROOT))
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    dist.init_process_group("gloo")
    calls = contenders()
    expected = calls["unsplit"]()[0]
    for call in calls.values():
        torch.testing.assert_close(call()[0], expected, atol=1e-4, rtol=0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for repeat in range(repeats):
        # The order alternates, so that no contender always follows the same other one.
        for name, call in calls.items() if repeat % 2 else reversed(calls.items()):
            dist.barrier()
            started = time.perf_counter()
            if name != "unsplit" or dist.get_rank() == 0:
                call()
            dist.barrier()
            times[name].append(time.perf_counter() - started)
    medians = {name: statistics.median(row) for name, row in times.items()}
    if dist.get_rank() == 0:
        for name, seconds in medians.items():
            gain = medians["unsplit"] / seconds
            print(f"  measured    {name}: {seconds * 1e3:.0f} ms, {gain:.2f} times")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        run_rank(max(arguments.repeats, 1))
    else:
        environment.enter()
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [sys.executable, *torchrun, f"--nproc-per-node={_RANKS}", *sys.argv]
        raise SystemExit(subprocess.call(command, env=os.environ | {"OMP_NUM_THREADS": "1"}))
