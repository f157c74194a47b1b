"""Traffic and shares of the weights. They follow from shapes, so the meta device will do."""

from types import SimpleNamespace
from typing import Any

import torch

import random_models
from parallel_core import Plan, nested
from parallel_core.compose import sharding_for
from workload import Workload, as_one_rank, busiest_rank


def steady_traffic(report: dict[str, Any]) -> dict[str, int]:
    return report["traffic"].get("stale") or report["traffic"]["exact"]


def describe_traffic(traffic: dict[str, int]) -> str:
    return (
        f"  counted     {traffic['blocking_bytes'] / 1e6:.1f} MB in "
        f"{traffic['blocking_collectives']} blocking collectives, and "
        f"{traffic['background_bytes'] / 1e6:.1f} MB in {traffic['background_collectives']} "
        "background ones, received by the busiest rank per call"
    )


def count(workload: Workload, plan: Plan) -> None:
    import comfy.ldm.modules.attention as attention

    from parallel_core.weights.comfy_loader import seam_of

    network = random_models.build(workload.family, torch.float16)
    inputs = workload.inputs(network, torch.float16, torch.device("meta"))
    mesh = busiest_rank(network, plan, workload.size[-2])
    whole = sum(weight.nbytes for weight in network.parameters())
    sharding_for(network, plan, rank=0).cut_weights()
    share = sum(weight.nbytes for weight in network.parameters())
    blocks = _watch_blocks(network, mesh)

    def forward(named: dict[str, Any]) -> Any:
        # ComfyUI's other kernels ask the device for its free memory.
        options = {
            "optimized_attention_override": lambda _, *a, **k: attention.attention_pytorch(*a, **k)
        }
        return getattr(network, seam_of(network))(**named | {"transformer_options": options})

    model = SimpleNamespace(network=network, forward=forward)
    with as_one_rank(model, plan, mesh, inputs) as (call, engine):
        for _ in range(2):  # an exact step, then a stale one
            call()
        print(describe_traffic(steady_traffic(engine.report())), "(16-bit)")
    if plan.tp > 1:
        print(f"  counted     {share / 1e9:.2f} GB on the largest rank: {share / whole:.1%}")
        for name, (sums, activations) in blocks.items():
            print(f"  counted     {name}: {sums} all-reduces, of {activations:.2f} activations")


def _watch_blocks(network: torch.nn.Module, mesh: Any) -> dict[str, tuple[int, float]]:
    """By class of block: its all-reduces, and their size in units of its own output."""
    found, starts = {}, {}

    def before(block: Any, _: Any) -> None:
        starts[block] = mesh.traffic.all_reduces, mesh.tp.summed_bytes

    def after(block: Any, _: Any, output: Any) -> None:
        sums, summed = mesh.traffic.all_reduces - starts[block][0], mesh.tp.summed_bytes
        if sums:
            size = sum(tensor.nbytes for tensor in nested.tensors(output))
            found[type(block).__name__] = sums, (summed - starts[block][1]) / size

    for module in network.modules():
        if type(module).__name__.endswith("Block"):
            module.register_forward_pre_hook(before)
            module.register_forward_hook(after)
    return found
