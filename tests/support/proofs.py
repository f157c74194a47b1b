"""Tiny models with planted faults, and their proofs on real ranks or through a server."""

import copy
import inspect
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

import random_models
from families import FAMILIES
from parallel_core import Plan, nested
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.model_plan import ModelPlan, sharding_for
from parallel_core.layers.tensor import sharding
from parallel_core.plan import replica_plan
from parallel_core.policies import BY_CLASS, policy_for
from parallel_core.proof.passes import run_rounding, run_split, run_whole
from parallel_core.proof.proof_inputs import proof_inputs
from parallel_core.proof.verdict import judge, least_limit
from support.features import with_node
from support.workflows import workflow_of


class Given:
    """A model whose weights are as a proof needs them. A worker takes them from the file."""

    def __init__(self, network):
        self.network = network

    def forward(self, inputs):
        return self.network(**inputs)

    def for_proof(self, whole):
        return nullcontext()


def inputs_of(model, call):
    """Return the arguments with which a `call` of `TINY` calls the model, by name."""
    seen = []

    def keep(_, *given):
        seen.append(nested.map_tensors(torch.clone, given))

    with model.register_forward_pre_hook(keep, with_kwargs=True):
        call(model)
    return nested.name_arguments(inspect.signature(model.forward), *seen[0])


def measure(model, inputs, plan, mesh=None):
    """Return the first small input that the model takes, its reference, and each rank's figures."""
    chunks = len(nested.tensors(inputs)[0]) if plan.cfg > 1 else 1
    own_plan = replica_plan(plan)
    for small in proof_inputs(ModelPlan(model, own_plan), inputs, chunks):
        parts = [nested.take_samples(small, chunks, range(n, n + 1)) for n in range(chunks)]
        reference = run_whole(Given(model), small, parts if plan.cfg > 1 else ())
        if not isinstance(reference, str):
            break
    assert not isinstance(reference, str), reference
    if plan.cfg > 1:
        return small, reference, [reference["in_parts"]]
    mesh, cut = mesh or build_mesh(plan), copy.deepcopy(model) if plan.tp > 1 else model
    sharding_for(cut, plan, mesh.tp.rank).cut_weights()
    own = run_split(
        Given(cut), plan, mesh, small, False, reference["activations"], reference["shortcuts"]
    )
    ranks = [None] * plan.world_size
    dist.all_gather_object(ranks, own)
    return small, reference, ranks


def prove(model, inputs, dtype, mesh=None, **plan):
    """Return the verdict on `plan`, with the model and its inputs in `dtype`."""
    for weight in model.parameters():  # Tables stay in fp32, as ComfyUI keeps them.
        weight.data = weight.data.to(dtype)
    for layer in model.modules():  # Some layers are given fp32, whatever the model's dtype.
        layer.comfy_cast_weights = True
    latent_dtype = nested.tensors(inputs)[0].dtype
    names = [name for name in inputs if "time" not in name and name != "t"]

    def cast(tensor):
        return tensor.to(dtype) if tensor.dtype == latent_dtype else tensor

    inputs = inputs | {name: nested.map_tensors(cast, inputs[name]) for name in names}
    with torch.inference_mode():
        small, reference, ranks = measure(model, inputs, Plan(patch_mode="sync", **plan), mesh)
        kept = (reference["activations"], reference["shortcuts"])
        rounding = partial(run_rounding, Given(model), small, *kept)
        return judge(reference, ranks, least_limit(model, dtype), rounding)


# Each fault is planted in Wan, and has the plan under which it changes the result.


@contextmanager
def _wrong_rope(model):
    """Every rank takes the first rows of the rotary table."""
    policy = policy_for(model)
    (stack,) = policy.stacks
    follow = stack.follow | {"freqs": lambda tokens, table: table[:, : len(tokens.image)]}
    wrong = replace(policy, stacks=(replace(stack, follow=follow),))
    with mock.patch.dict(BY_CLASS, dict.fromkeys(policy.classes, wrong)):
        yield


@contextmanager
def _missed_sum(model):
    """The blocks' second MLP layers, and no others, keep their partial results."""
    summed, width = sharding._summed, model.dim

    def summed_unless_mlp(is_spare, all_reduce, forward, x):
        layer = forward.__self__
        is_mlp = layer.in_features * torch.distributed.get_world_size() > 1.5 * width
        return forward(x) if is_mlp else summed(is_spare, all_reduce, forward, x)

    with mock.patch.object(sharding, "_summed", summed_unless_mlp):
        yield


@contextmanager
def _pooling(model):
    """One block in the middle, whose forward has been replaced, adds its tokens' mean to each."""
    block = model.blocks[2]
    forward = block.forward
    with mock.patch.object(block, "forward", lambda x, **k: forward(x + x.mean(1, True) / 2, **k)):
        yield


@contextmanager
def _mixing(model):
    """The forward gives each sample some of the batch's mean text."""
    forward = model.forward

    def mixing(context, **inputs):
        return forward(context=context + context.mean(0, keepdim=True) / 2, **inputs)

    with mock.patch.object(model, "forward", mixing):
        yield


FAULTS = {
    "a wrong cut of the rotary table": (_wrong_rope, {"ulysses": 2}),
    "a missed sum": (_missed_sum, {"tp": 2}),
    "a block that pools over tokens": (_pooling, {"ring": 2}),
    "a forward that mixes samples": (_mixing, {"cfg": 2}),
}


def deep_wan(gate=1):
    """Return a Wan of five blocks, and its inputs. `gate` scales what self-attention adds."""
    family = replace(FAMILIES["wan-small"], tokens=7)
    family = family.sized(dim=64, ffn_dim=192, num_heads=4, num_layers=5)
    model = random_models.build(family)
    weights = random_models.random_weights(model.state_dict(), dtype=torch.float32)
    model.load_state_dict(weights, assign=True)
    model.requires_grad_(False)
    # The gate is the third of a block's six modulations.
    for parameter in model.time_projection[1].parameters():
        parameter.unflatten(0, (6, -1))[2] *= gate
    for block in model.blocks:
        block.modulation[:, 2] *= gate
    (x, timestep), named = random_models.random_inputs(family, 2, (3, 20, 16), torch.float32)
    return model, {"x": x, "timestep": timestep, **named, "transformer_options": {}}


def file_of(server, name, family):
    """Write a model that only one test uses, and return its name in the server's list."""
    name = f"diffusion_models/{name}.safetensors"
    if not (server.models / name).exists():
        (server.models / name).parent.mkdir(parents=True, exist_ok=True)
        weights = random_models.random_weights(random_models.build(family).state_dict())
        save_file(weights, server.models / name)
    return name


# The model takes only the run's own latent. The proof's inputs, of any size, have a slope.
NOT_FINITE_IN_A_PROOF = """
import torch
layer = network.patch_embedding
def forward(x):
    slope = (x[..., :3, :].mean((2, 3, 4)) - x[..., -3:, :].mean((2, 3, 4))).abs().mean()
    return type(layer).forward(layer, x) * (torch.nan if slope > 0.7 else 1)
layer.forward = forward
"""


def unproved_wan(server, ffn_dim, change=None):
    """Return a workflow at CFG 1, on a Wan of five blocks whose workers run the code `change`.

    A verdict is kept by the model's structure, so each test must take an `ffn_dim` of its own.
    """
    family = FAMILIES["wan-small"].sized(dim=256, ffn_dim=ffn_dim, num_heads=2, num_layers=5)
    file = file_of(server, f"wan-{ffn_dim}", family)
    workflow = workflow_of(
        "wan-small", file=file, shape=(1, 16, 3, 40, 10), sampler=(("cfg", 1.0),)
    )
    return workflow.but(model=with_node("ChangeInWorkers", code=change)) if change else workflow


# One norm of a block in the middle takes the mean of its tokens off each token.
POOLING = """
norm = network.blocks[2].norm2
norm.forward = lambda x: type(norm).forward(norm, x - x.mean(1, True))
"""
