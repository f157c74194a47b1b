"""`parallelize`, for scripts in which every rank runs the same code, as under `torchrun`."""

import inspect
import os
import zlib
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import nested
from .comm.group import Group, as_bytes
from .comm.mesh import Mesh, build_mesh
from .compose import SplitModel
from .fit import Fit
from .layers.branches import Place, Signature
from .layers.exchange import Turn
from .layers.overrides import Overrides
from .layers.shard import Shard, Sharding
from .memory import free_bytes
from .nested import Inputs
from .plan import Plan, describe, split

Model = TypeVar("Model", bound=nn.Module)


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
    if plan.world_size > 1:
        _join_world(model, plan)
    if isinstance(forward, _SplitForward):
        forward = forward.remove()
    model.forward = _SplitForward(model, forward, plan) if plan.world_size > 1 else forward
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
        inputs = _first_ranks(inputs, self._mesh.world, _device_of(self._model))
        self._follow_the_model()
        self._check(inputs)

        halves, batch = self._mesh.cfg, len(nested.tensors(inputs)[0])
        if halves.size == 1 or batch == 1:  # one sample: both halves compute it, and none waits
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
        turn = Turn()
        try:
            if self._split.fit.keeps_history:
                turn = self._split.turn(self._locate(inputs), inputs)
                self._check_memory(inputs)
            return self._split.run(forward, inputs, turn)
        except BaseException:
            self._split.forget()  # a history is half written
            raise

    def _check_memory(self, inputs: Inputs) -> None:
        """Once for each size, and on all ranks alike."""
        if (signature := self._split.signature(inputs)) in self._fitting:
            return
        fit, latent = self._split.fit, nested.tensors(inputs)[0]
        room = self._mesh.control.least(free_bytes(latent.device))
        fit.check_kept(fit.kept_values(latent.shape) * latent.itemsize, room)
        self._fitting.add(signature)

    def _locate(self, inputs: Inputs) -> Place:
        """Timesteps fall within a run, and a branch keeps its conditioning."""
        policy = self._split.fit.policy
        assert policy is not None
        timestep = "timestep" if "timestep" in inputs else "timesteps"
        time = float(torch.as_tensor(inputs[timestep]).max())
        varying = {next(iter(inputs)), timestep, *policy.residuals}
        conditioning = {name: value for name, value in inputs.items() if name not in varying}
        branch = tuple(_checksum(tensor) for tensor in nested.tensors(conditioning))
        run, step, previous_time, _ = self._place
        if time > previous_time:
            run, step = run + 1, 0
        elif time < previous_time:
            step += 1
        self._place = Place(run, step, time, branch)
        return self._place


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(as_bytes(tensor.cpu()).numpy().tobytes())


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
