"""`parallelize`, for scripts in which every rank runs the same code, as under `torchrun`."""

import inspect
import logging
import math
import os
from collections.abc import Callable, Hashable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import nested
from .caching.decision import Tally, warn_if_short, warn_of_unused
from .caching.skipping import Phase
from .comm.group import Group, as_bytes
from .comm.mesh import Mesh, build_mesh
from .compose import SplitModel, Way
from .fit import Fit
from .layers.branches import Place, Signature
from .layers.overrides import Overrides
from .layers.shard import Shard, Sharding
from .memory import free_bytes
from .nested import Inputs
from .plan import Plan, describe, split

Model = TypeVar("Model", bound=nn.Module)

log = logging.getLogger("distri")


def parallelize(model: Model, plan: Plan) -> Model:
    """Split each call of `model` over the ranks, in place, and return it. For inference only.

    It joins the process group that exists, or makes one from `torchrun`'s variables. The model
    still takes and returns whole tensors, and every call uses rank 0's inputs. Calling
    `parallelize` again on the same model replaces its plan, unless that has cut the weights.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"plan is {plan!r}. Pass a parallel_core.Plan, such as Plan(patch=2).")
    forward = model.forward
    if isinstance(forward, _SplitForward):
        forward.check_removable()
    Fit(model, plan)
    warn_of_unused(plan)
    if plan.world_size > 1:
        _join_world(model, plan)
    if isinstance(forward, _SplitForward):
        forward = forward.remove()
    plain = plan.world_size == 1 and plan.cache == "none"
    model.forward = forward if plain else _SplitForward(model, forward, plan)
    return model


def shard(model: Model, *rules: Shard, group: Any = None) -> Model:
    """Split any module's weights by `rules`, in place, and return it. For inference only.

    `group` is a process group, by default the default one. Its ranks must hold the same weights
    and pass the same inputs, and all get the whole result.
    """
    ranks = Group.of(group)
    sharding = Sharding(model, rules, ranks.rank, ranks.size)
    sharding.cut_weights()
    sharding.install(ranks, Overrides())
    model.forward = torch.no_grad()(model.forward)  # the sums have no backward
    return model


def _join_world(model: nn.Module, plan: Plan) -> None:
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", "1"))
    if ranks != plan.world_size:
        raise ValueError(
            f"The plan ({describe(plan)}) takes {plan.world_size} ranks, but there are {ranks}. "
            f"Start the script with: torchrun --nproc-per-node {plan.world_size} SCRIPT"
        )
    if dist.is_initialized():
        return
    device, own_gpu = _device_of(model), int(os.getenv("LOCAL_RANK", "0"))
    if device.type == "cuda" and device.index == 0 and own_gpu > 0:
        raise ValueError(
            f"Local rank {own_gpu} has its model on cuda:0, which is rank 0's. Move it to "
            f"cuda:{own_gpu}, or call parallelize before .to('cuda')."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif own_gpu < torch.cuda.device_count():
        torch.cuda.set_device(own_gpu)  # so that a later .to("cuda") means this rank's card
    nccl = torch.cuda.is_available() and dist.is_nccl_available()
    dist.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")


def _device_of(model: nn.Module) -> torch.device:
    return next(model.parameters(), torch.empty(0)).device


class _SplitForward:
    """Stands in for a model's `forward`."""

    def __init__(self, model: nn.Module, forward: Callable[..., Any], plan: Plan) -> None:
        update_wrapper(self, forward, updated=())  # pipelines inspect the signature
        self._model, self._forward, self._plan = model, forward, plan
        self._signature = inspect.signature(forward)
        self._mesh: Mesh = build_mesh(plan)
        self._split = SplitModel(model, plan, self._mesh)
        try:
            self._split.sharding.cut_weights()
        except ValueError:
            self._split.remove()
            raise
        self._modules = list(model.modules())
        self._tally: Tally | None = None  # of the run, until it has been logged
        self._warned_of_batch = False
        self._fitting: set[Signature] = set()
        self._place = Place(run=0, step=-1, time=float("inf"), branch=None)

    def check_removable(self) -> None:
        if self._plan.tp > 1:
            raise ValueError(
                "This model's weights are already cut by tensor parallel, so its plan and layers "
                "cannot change. Load it again, and add LoRAs or fuse before parallelize."
            )

    def remove(self) -> Callable[..., Any]:
        self.check_removable()
        self._split.remove()
        return self._forward

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        forward = partial(nested.call_named, self._forward, len(args))
        inputs = nested.name_arguments(self._signature, args, kwargs)
        if self._mesh.world.size > 1:
            inputs = _first_ranks(inputs, self._mesh.world, _device_of(self._model))
        self._follow_the_model()
        self._check(inputs)
        self._check_memory(inputs)

        halves, batch = self._mesh.cfg, len(nested.tensors(inputs)[0])
        if halves.size == 1 or batch == 1:  # one sample: both halves compute it, and none waits
            if halves.size > 1 and not self._warned_of_batch and self._mesh.world.rank == 0:
                log.warning("Distri: a call has one sample, so CFG parallel gains nothing on it")
                self._warned_of_batch = True
            return self._run(forward, inputs)
        shares = split(batch, halves.size)
        own = self._run(forward, nested.take_samples(inputs, batch, shares[halves.rank]))
        sizes = [len(share) for share in shares]
        return nested.map_tensors(lambda part: halves.gather(part, 0, sizes), own)

    def _follow_the_model(self) -> None:
        # A LoRA loaded after `parallelize` adds convolutions, which need halos too.
        modules = list(self._model.modules())
        if modules != self._modules:
            self.remove()
            self._modules = []  # so that a refusal here is not forgotten
            self._split = SplitModel(self._model, self._plan, self._mesh)
            self._modules = modules

    def _check(self, inputs: Inputs) -> None:
        fit = self._split.fit
        if found := fit.obstacles(inputs):
            raise ValueError(
                f"The plan ({describe(self._plan)}) would change the effect of "
                f"{', '.join(found)}. Leave that out, or run this model unsplit."
            )
        fit.check_latent(nested.tensors(inputs)[0].shape)

    def _run(self, forward: Callable[[Inputs], Any], inputs: Inputs) -> Any:
        run = partial(self._split.run, forward, self._split.with_own_residuals(inputs))
        if not self._split.fit.keeps_state:
            return run(Way())
        try:
            place = self._locate(inputs)
            way = self._split.decide(place, inputs, run, self._mesh.cfg.all_agree)
            if self._plan.cache != "none":
                self._count(place, inputs, way)
            return run(way)
        except BaseException:
            self._split.forget()  # a history is half written
            raise

    def _check_memory(self, inputs: Inputs) -> None:
        """Once for each size, before the batch is cut, so that all ranks refuse alike."""
        fit = self._split.fit
        if not fit.keeps_state or (signature := self._split.signature(inputs)) in self._fitting:
            return
        latent = nested.tensors(inputs)[0]
        shape = (math.ceil(len(latent) / self._plan.cfg), *latent.shape[1:])
        stale, cached = (values * latent.itemsize for values in fit.kept_values(shape))
        fit.check_kept(stale, cached, self._mesh.world.least(free_bytes(latent.device)))
        self._fitting.add(signature)

    def _locate(self, inputs: Inputs) -> Place:
        """Timesteps fall within a run, and a branch keeps its conditioning."""
        policy = self._split.fit.policy
        assert policy is not None
        timestep = "timestep" if "timestep" in inputs else "timesteps"
        time = float(torch.as_tensor(inputs[timestep]).max())
        varying = {next(iter(inputs)), timestep, *policy.residuals}
        conditioning = {name: value for name, value in inputs.items() if name not in varying}
        self._place = _next_place(self._place, time, _checksums(nested.tensors(conditioning)))
        return self._place

    def _count(self, place: Place, inputs: Inputs, way: Way) -> None:
        if place.step == 0:
            self._tally = Tally()
        if self._tally is not None:
            self._tally.add(self._split.describe_cache(inputs), place.step, way.phase is Phase.SKIP)
            if place.steps and self._mesh.world.rank == 0:
                log.info("Distri: %s", self._tally.summary())
                warn_if_short(self._plan, place.steps)
                self._tally = None


def _next_place(earlier: Place, time: float, branch: Hashable) -> Place:
    if time > earlier.time:
        return Place(earlier.run + 1, 0, time, branch)
    if time == earlier.time:
        return earlier._replace(branch=branch)
    # No schedule is in sight. Take it for the last step if two more like it would pass zero.
    step = earlier.step + 1
    last = step > 0 and time < 2 * (earlier.time - time)
    return Place(earlier.run, step, time, branch, steps=step + 1 if last else None)


def _checksums(tensors: list[Tensor]) -> tuple[int, ...]:
    """Made on the device: fetching a prompt would cost more than a skipped step does."""
    return tuple(int(as_bytes(tensor).sum()) for tensor in tensors)


def _first_ranks(inputs: Inputs, world: Group, device: torch.device) -> Inputs:
    """Rank 0's tensors and numbers in the place of this rank's."""

    def outline(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return {"shape": leaf.shape, "dtype": str(leaf.dtype).removeprefix("torch.")}
        return leaf if isinstance(leaf, int | float) else None

    own = [outline(leaf) for leaf in nested.leaves(inputs)]
    outlines = world.broadcast_json(own, device)
    if len(outlines) != len(own):
        raise ValueError("The ranks called the model with different arguments. Run one script.")
    remaining = iter(outlines)

    def receive(leaf: Any) -> Any:
        first = next(remaining)
        if not isinstance(first, dict):
            return leaf if first is None else first
        if world.rank == 0:
            tensor = leaf.to(device).contiguous()
        else:
            dtype = getattr(torch, first["dtype"])
            tensor = torch.empty(first["shape"], dtype=dtype, device=device)
        world.broadcast(tensor)
        return tensor

    return nested.map_leaves(receive, inputs)
