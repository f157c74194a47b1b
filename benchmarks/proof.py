"""Times the proof of a split against a step, on real workers with random weights.

The first run has no verdict. The second has new workers and a newly opened model, as after a
restart, and finds the verdict in the file. Ranks share a card if there are too few cards, and a
step then takes as long as it would on one.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

if TYPE_CHECKING:  # These need the environment, which `enter` makes.
    from parallel_core import Plan
    from parallel_core.comfyui.source import Source
    from workload import Case

_ALLOWED_STEPS, _ALLOWED_SECONDS = 2, 2  # A first proof may take the larger of these two.


def run(
    source: "Source", plan: "Plan", case: "Case", user: argparse.Namespace
) -> tuple[list[float], list[float], str]:
    """Return each call's seconds, the part of them that went to the verdict, and the verdict."""
    import torch

    from parallel_core.overrides import Overrides
    from workload import pack_host, pack_module, sampler_calls, seconds

    host, in_proofs = pack_host(), []
    proofs = pack_module("nodes.remote_model.run_proofs").RunProofs

    def timed(require: Callable[..., None]) -> Callable[..., None]:
        def wrapper(*args: object, **kwargs: object) -> None:
            started = time.perf_counter()
            require(*args, **kwargs)
            in_proofs.append(time.perf_counter() - started)

        return wrapper

    cards = 0 if user.cpu else torch.cuda.device_count()
    devices = tuple(f"cuda:{rank % cards}" if cards else "cpu" for rank in range(plan.world_size))
    loaded = pack_module("parallel_core.comfyui.loader").load(source)
    patcher = pack_module("nodes.remote_model.patcher").RemotePatcher.adopt(loaded, source, host)
    patcher = patcher.configured(**vars(plan))
    patcher = patcher.with_settings(devices=devices, resident_percent=user.resident)
    patcher.load(patcher.load_device)
    patcher.remote.open_run((1, case.family.channels, *case.size), {"positive": []}).begin()
    try:
        with Overrides() as overrides:
            overrides.set(proofs, "require", timed(proofs.require))
            call = sampler_calls(patcher, case)
            calls = [seconds(call) for _ in range(1 + user.repeats)]
        return calls, in_proofs, host.session.snapshot()["run"]["proof"]
    finally:
        patcher.remote.end_run()
        host.session.close()


def main(user: argparse.Namespace, folder: Path) -> None:
    import torch

    import random_models
    from families import FAMILIES
    from parallel_core.comfyui.source import Source
    from parallel_core.plan import describe
    from report import parse_plan, parse_size
    from workload import Case

    if user.model not in FAMILIES:
        raise ValueError(f"--model {user.model}: use one of {', '.join(FAMILIES)}")
    plans = [parse_plan(text) for text in user.plan]
    if user.repeats < 1 or any(plan.world_size == 1 for plan in plans):
        raise ValueError("--repeats must be above zero, and each --plan must split the model")
    family, on_gpu = FAMILIES[user.model], torch.cuda.is_available() and not user.cpu
    case = Case(family, parse_size(user.size, family))
    random_models.import_comfy("cuda" if on_gpu else "cpu")
    import folder_paths

    folder_paths.set_user_directory(str(folder))  # No earlier verdict is there.
    path = folder / "diffusion_models" / "random.safetensors"
    source = Source("diffusion_models", str(random_models.write_model_quickly(path, user.model)))
    print(
        f"{user.model} at {user.size}, on {'GPUs' if on_gpu else 'CPUs'}; torch {torch.__version__}"
    )
    for plan in plans:
        print(f"\n{describe(plan)}", flush=True)
        with torch.inference_mode():
            first, proving, verdict = run(source, plan, case, user)
            later, looking_up, _ = run(source, plan, case, user)
        step = median([*first[1:], *later[1:]])
        allowed = max(_ALLOWED_STEPS * step, _ALLOWED_SECONDS)
        print(f"  {verdict}")
        print(
            f"  measured    first proof: {proving[0]:.2f} s, or {proving[0] / step:.2f} steps "
            f"of {step:.3g} s; {'within' if proving[0] <= allowed else 'over'} {allowed:.2f} s"
        )
        # On a GPU the proof also loads kernels, which the first call would otherwise wait for.
        print(f"  measured    first call: {first[0]:.2f} s with it, {later[0]:.2f} s without")
        print(
            f"  measured    later runs: {1e3 * looking_up[0]:.1f} ms once for each opened model, "
            f"and {1e3 * median(looking_up[1:]):.2f} ms for a call",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="flux-deep", help="a name in scripts/families.py")
    add("--size", default="512", help="pixels, as 1024, 1216x832 or, with frames, 848x480x61")
    add("--plan", nargs="+", default=["ulysses=2", "tp=2"], help="such as ring=2 or cfg=2,tp=2")
    add("--resident", type=int, choices=range(101), metavar="PERCENT", help="as in Set Offload")
    add("--repeats", type=int, default=3, help="the steps that are timed in each run")
    add("--cpu", action="store_true", help="even if there is a GPU")
    arguments = parser.parse_args()
    environment.enter()
    with tempfile.TemporaryDirectory(dir=environment.CACHE, ignore_cleanup_errors=True) as scratch:
        try:
            main(arguments, Path(scratch))
        except ValueError as error:
            raise SystemExit(str(error)) from None
