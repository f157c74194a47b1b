"""`parallelize`, for scripts in which every rank runs the same code, as under `torchrun`."""

import logging
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import nn

from ..caching.decision import unused_by_cache
from ..comm.codecs import warn_of_unused_compression
from ..comm.group import Group
from ..engine.model_plan import ModelPlan
from ..layers.tensor.sharding import Shard, Sharding
from ..layers.weight_guard import WeightGuard
from ..overrides import Overrides
from ..plan import Plan, check_whole, describe, micro_batches_of
from . import foreign_hooks, graphs, offload
from .forward import SplitForward
from .world import cpu_world, join_world, share_generators

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("distri")


def parallelize(model: Model, plan: Plan, *, resident_percent: int = 100) -> Model:
    """Split each call of `model` over the ranks, in place, and return it. For inference only.

    It joins the process group that exists, or makes one from `torchrun`'s variables, and gives
    every rank the state of rank 0's random generators. The model still takes and returns whole
    tensors, and every call uses rank 0's inputs. Calling `parallelize` again on the same model
    replaces its plan, unless that has cut the weights. On a GPU, calls replay as CUDA graphs
    where that is safe, unless `DISTRI_EAGER=1` is set.

    Below 100, `resident_percent` keeps only that share of the blocks on the model's device. The
    others stay in RAM, wherever the model is moved, and stream in as they are needed. Exact.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is {plan!r}. Pass a parallel_core.Plan, such as Plan(patch=2).")
    check_whole("resident_percent", resident_percent, 0, 100)
    if earlier := SplitForward.of(model):
        earlier.check_removable()
    model_plan = ModelPlan(model, plan)
    foreign_hooks.check_order(model, replaces_layers=plan.tp > 1 or model_plan.banding is not None)
    if resident_percent < 100:
        offload.check(model, model_plan)
    for warning in unused_by_cache(plan):
        log.warning("Distri: %s", warning)
    warn_of_unused_compression(plan)
    if plan.micro_batches != micro_batches_of(plan):
        log.warning(
            "Distri: micro_batches has no effect on this plan (%s). It acts only on sequence or "
            "tensor parallel.",
            describe(plan),
        )
    may_capture = graphs.has_graphs()
    if plan.world_size > 1:
        join_world(model, plan)
        with cpu_world() as world:
            share_generators(model, world)
            may_capture = world.all_true(may_capture)
    if earlier:
        earlier.remove()
    if plan.world_size > 1 or plan.cache != "none" or plan.compile or resident_percent < 100:
        SplitForward(model, plan, resident_percent, may_capture)
    return model


def shard(model: Model, *rules: Shard, group: "dist.ProcessGroup | None" = None) -> Model:
    """Split any module's weights by `rules`, in place, and return it. For inference only.

    `group` is a process group, by default the default one. Its ranks must hold the same weights
    and pass the same inputs, and all get the whole result.
    """
    ranks = Group.of(group)
    sharding = Sharding(model, rules, ranks.rank, ranks.size)
    sharding.cut_weights()
    sharding.install(ranks, overrides := Overrides())
    guard = WeightGuard(model, sharding.wrapped_layers, overrides)
    # The all-reduces have no backward.
    model.forward = torch.no_grad()(guard.watching()(model.forward))
    return model
