"""Traffic and shares of the weights. They follow from shapes, so the meta device will do."""

from types import SimpleNamespace

import torch
from torch import nn

import random_models
from activations import peak_bytes
from parallel_core import Plan, nested
from parallel_core.comfyui.setup import route_attention
from parallel_core.comm.mesh import Mesh
from parallel_core.engine.model_plan import sharding_for
from parallel_core.engine.reports import EngineReport
from workload import Case, LocalGroup, as_one_rank, busiest_rank, guessing_for


def steady_traffic(report: EngineReport) -> dict[str, int]:
    """Return the traffic of a stale call if the plan makes those, or else of an exact one."""
    return report["traffic"].get("stale") or report["traffic"]["exact"]


def describe_traffic(traffic: dict[str, int]) -> str:
    return (
        f"  counted     {traffic['blocking_bytes'] / 1e6:.1f} MB in "
        f"{traffic['blocking_collectives']} blocking collectives, and "
        f"{traffic['background_bytes'] / 1e6:.1f} MB in {traffic['background_collectives']} "
        "background ones, received by the busiest rank per call"
    )


def count(case: Case, plan: Plan) -> None:
    network = random_models.build(case.family, torch.float16).to("meta")
    inputs = case.inputs(network, torch.float16, torch.device("meta"))
    mesh = busiest_rank(network, plan, case.size[-2])
    seam = getattr(network, "_forward", network.forward)
    model = SimpleNamespace(network=network, forward=lambda named: seam(**named))
    whole = sum(weight.nbytes for weight in network.parameters())

    with route_attention(_fused_attention), guessing_for(network):
        with as_one_rank(model, Plan(), Mesh(), inputs) as (call, _):
            unsplit = peak_bytes(call)
        sharding_for(network, plan, rank=0).cut_weights()
        blocks = _watch_blocks(network, mesh) if plan.tp > 1 else {}
        with as_one_rank(model, plan, mesh, inputs, case.pictures) as (call, engine):
            peak = peak_bytes(call)  # The first step is exact.
            call()  # The second is stale, if the plan allows that.
            print(describe_traffic(steady_traffic(engine.report())), "(16-bit)")
    print(f"  counted     {peak / 1e9:.2f} GB of activations at most: {peak / unsplit:.1%} of one")
    if plan.tp > 1:
        shard = sum(weight.nbytes for weight in network.parameters())
        print(f"  counted     {shard / 1e9:.2f} GB on the largest rank: {shard / whole:.1%}")
    for name, (sums, activations) in blocks.items():
        print(f"  counted     {name}: {sums} all-reduces, of {activations:.2f} activations")


def _fused_attention(_: object, query: torch.Tensor, *__: object, **___: object) -> torch.Tensor:
    """Allocate only the output, as a GPU's kernels do. On meta, torch would hold all scores."""
    return query.new_empty(query.transpose(1, 2).shape).transpose(1, 2)


def _watch_blocks(network: nn.Module, mesh: Mesh) -> dict[str, tuple[int, float]]:
    """Return a dict that a call fills with each kind of block's all-reduces and their size.

    The size is in units of the block's own output.
    """
    found, starts, tp = {}, {}, mesh.tp
    assert isinstance(tp, LocalGroup)

    def before(block: nn.Module, _: object) -> None:
        starts[block] = mesh.traffic.all_reduces, tp.summed_bytes

    def after(block: nn.Module, _: object, output: object) -> None:
        sums, summed = mesh.traffic.all_reduces - starts[block][0], tp.summed_bytes
        if sums:
            size = sum(tensor.nbytes for tensor in nested.tensors(output))
            found[type(block).__name__] = sums, (summed - starts[block][1]) / size

    for module in network.modules():
        if type(module).__name__.endswith("Block"):
            module.register_forward_pre_hook(before)
            module.register_forward_hook(after)
    return found
