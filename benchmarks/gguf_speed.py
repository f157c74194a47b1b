"""A plan on a GGUF model against one worker on that model. Stock ComfyUI cannot open the file."""

import statistics
from pathlib import Path

import gguf
import torch
from safetensors import safe_open

from parallel_core import Plan
from parallel_core.comfyui.source import Source
from workload import Case, pack_host, seconds, through_workers

_WARM_CALLS = 3  # On a GPU the third call is the first that is replayed.
_CALLS_IN_A_TURN = 3


def converted(source: Source, kind: str) -> Source:
    """Write the model as GGUF, with its blocks' matrices in that type and the rest as they are."""
    path, code = Path(source.path).with_suffix(".gguf"), gguf.GGMLQuantizationType[kind]
    writer = gguf.GGUFWriter(path, "benchmark", use_temp_file=True)
    with safe_open(source.path, "np") as file:
        for key, text in (file.metadata() or {}).items():
            writer.add_string(key, text)
        for name in file.keys():  # noqa: SIM118  It is no dict.
            weight = file.get_tensor(name)
            if "block" in name and weight.ndim == 2 and not weight.shape[1] % 32:
                writer.add_tensor(name, gguf.quantize(weight, code), raw_dtype=code)
            else:
                writer.add_tensor(name, weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Source(source.kind, str(path))


def compare(source: Source, case: Case, plan: Plan, repeats: int) -> None:
    """The two take turns, to share any drift. A session holds one plan, so each turn loads anew."""
    turns = [[_turn(source, case, each) for each in (Plan(), plan)] for _ in range(repeats)]
    (one, whole), (ours, shard) = (
        map(statistics.median, zip(*own, strict=True)) for own in zip(*turns, strict=True)
    )
    ratios = sorted(alone / split for (alone, _), (split, _) in turns)
    print(
        f"  measured    {ours * 1e3:.1f} ms against one worker's {one * 1e3:.1f} ms: "
        f"{one / ours:.2f} times"
    )
    print(f"  measured    from {ratios[0]:.2f} to {ratios[-1]:.2f} over {repeats} turns")
    print(f"  measured    {shard / 1e6:.0f} MB on the largest rank, of {whole / 1e6:.0f} MB")


def _turn(source: Source, case: Case, plan: Plan) -> tuple[float, int]:
    """Return the seconds of a call, and the bytes of the largest rank's weights."""
    session = pack_host().session
    torch.set_num_threads(plan.world_size)  # The workers divide the host's threads.
    with through_workers(source, plan, case) as call:
        torch.set_num_threads(1)
        held = max(used["held"] for used in session.memory.values())
        for _ in range(_WARM_CALLS):
            call()
        taken = statistics.median(seconds(call) for _ in range(_CALLS_IN_A_TURN))
    session.close()
    return taken, held
