"""Times all checks for other packs' changes, on a full-size model from a stock loader.

No worker runs. The weights are zeros in a sparse file, and the loader's model has views of them.
Between two checks a step's tensors push the layers out of the CPU's caches, as they do in a run.
"""

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import environment

_ALLOWED_MS = 20
_STEP_BYTES = 64 << 20


def write_zeros(path: Path, family: str) -> Path:
    import random_models

    header, end = {}, 0
    for name, like in random_models.build(family).state_dict().items():
        start, end = end, end + 2 * like.numel()
        header[name] = {"dtype": "F16", "shape": like.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return path


def milliseconds(check: Callable[[], object], repeats: int) -> float:
    import torch

    step, times = torch.zeros(_STEP_BYTES, dtype=torch.uint8), []
    for _ in range(repeats):
        step.add_(1)
        started = time.perf_counter()
        check()
        times.append(1e3 * (time.perf_counter() - started))
    return median(times)


def time_checks(path: Path, calls: int, repeats: int) -> None:
    import comfy.sd

    from workload import pack_host, pack_module

    source = pack_module("parallel_core.comfyui.source").Source("diffusion_models", str(path))
    stock = pack_module("parallel_core.comfyui.loader").load(source).patcher
    stock.cached_patcher_init = (comfy.sd.load_diffusion_model, (str(path), {}))
    remote = pack_module("nodes.remote_model.adopt").as_remote(stock, pack_host()).remote
    flags = pack_module("parallel_core.torch_flags")

    def at_each_call() -> None:
        assert remote.replacements.find() is None
        flags.current()

    once = milliseconds(remote.check_unaltered, repeats)
    layers = milliseconds(remote.replacements.check_layers, repeats)
    each = milliseconds(at_each_call, repeats)
    total = once + calls * each
    print(f"  measured    weights and layers, as ComfyUI loads the model: {once:.2f} ms")
    print(f"  measured    code and flags, before each call: {each:.3f} ms")
    verdict = "within" if total <= _ALLOWED_MS else "over"
    print(f"  summed      a run of {calls} calls: {total:.1f} ms; {verdict} {_ALLOWED_MS} ms")
    print(
        f"  measured    while the workers compute, and so not in that sum: {once:.2f} ms in the "
        f"first call, and {layers:.2f} ms in each other"
    )


def main(user: argparse.Namespace, folder: Path) -> None:
    import torch

    import random_models
    from families import FAMILIES

    if unknown := set(user.model) - FAMILIES.keys():
        raise ValueError(f"--model {min(unknown)}: use one of {', '.join(FAMILIES)}")
    if min(user.calls, user.repeats) < 1:
        raise ValueError("--calls and --repeats must be above zero")
    random_models.import_comfy()
    import folder_paths

    folder_paths.set_user_directory(str(folder))
    folder_paths.add_model_folder_path("diffusion_models", str(folder))
    for name in user.model:
        path = write_zeros(folder / f"{name}.safetensors", name)
        print(f"{name}, {path.stat().st_size / 1e9:.1f} GB; torch {torch.__version__}")
        with torch.inference_mode():
            time_checks(path, user.calls, user.repeats)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", nargs="+", default=["flux", "wan"], help="names in scripts/families.py")
    add("--calls", type=int, default=20, help="of the denoiser, in one run")
    add("--repeats", type=int, default=30)
    arguments = parser.parse_args()
    environment.enter()
    with tempfile.TemporaryDirectory(dir=environment.CACHE, ignore_cleanup_errors=True) as scratch:
        try:
            main(arguments, Path(scratch))
        except ValueError as error:
            raise SystemExit(str(error)) from None
