"""Infers policies for tiny models, whose written ones are hidden, and runs them on ranks."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

from parallel_core import Plan, nested
from parallel_core.comm.graph_breaks import GraphBreaks
from parallel_core.comm.mesh import build_mesh
from parallel_core.engine.engine import Engine
from parallel_core.engine.model_plan import sharding_for
from parallel_core.inference.infer import infer_policy
from parallel_core.layers.branch_state import StepInfo
from parallel_core.policies import BY_CLASS
from parallel_core.policies.inferred import attach
from support.other_models import OTHERS
from support.proofs import prove
from support.tiny_models import TINY
from support.tolerance import relative_error
from support.toy_transformers import TOYS


def model_and_call(name):
    """Return a new model, the function that runs it, and the arguments for that."""
    if name in TINY:
        model, call = TINY[name]()
        return model, lambda inputs: model(**inputs), call(mock.Mock(side_effect=dict))
    model, inputs = TOYS[name]() if name in TOYS else (OTHERS[name].build(), OTHERS[name].call())
    innermost = "_forward" if hasattr(model, "_forward") else "forward"
    return model, lambda named: getattr(model, innermost)(**named), inputs


@cache
def inferred(name):
    return infer_policy(*model_and_call(name))


@contextmanager
def hiding_written_policies(but=()):
    with mock.patch.dict(BY_CLASS, but, clear=True):
        yield


def engine_of(name, text, plan, capture=None):
    """Split a new model as a worker does, by the policy that `text` describes."""
    model, forward, inputs = model_and_call(name)
    if text:
        attach(model, text)
    mesh = build_mesh(plan, GraphBreaks() if capture else None)
    sharding_for(model, plan, mesh.tp.rank).cut_weights()
    denoiser = SimpleNamespace(network=model, forward=forward)
    return Engine(denoiser, plan, mesh, torch.device("cpu"), capture), inputs


class Share(NamedTuple):
    """A rank's error, and its parts of the whole model's work and weights."""

    error: float
    linears: float
    attention: float
    weights: float


def _counted(function):
    """Return a function's result, the work of its linears, and that of its attention."""
    with FlopCounterMode(display=False) as counter:
        output = function()
    flop = counter.get_flop_counts()["Global"]
    linears = sum(n for operator, n in flop.items() if operator.__name__ in ("mm", "addmm"))
    attention = sum(n for operator, n in flop.items() if "bmm" in operator.__name__)
    return torch.cat([tensor.flatten() for tensor in nested.tensors(output)]), linears, attention


def _size(model):
    return sum(weight.numel() for weight in model.parameters())


@torch.no_grad()
def share_of(name, text, fields, written=()):
    """Run on each rank: compare the split that `text` describes with the whole model.

    `written` has the only written policies that there are, by class.
    """
    whole, forward, inputs = model_and_call(name)
    expected, linears, attention = _counted(lambda: forward(inputs))
    with hiding_written_policies(written):
        engine, inputs = engine_of(name, text, Plan(patch_mode="sync", **fields))
        output, own_linears, own_attention = _counted(
            lambda: engine.call(inputs, StepInfo(0, 0, 0.0, None))
        )
    weights = _size(engine.model_plan.model) / _size(whole)
    error = relative_error(output, expected)
    return Share(error, own_linears / linears, own_attention / attention, weights)


def verdict_on(name, text, fields, dtype=torch.float32):
    """Run on each rank: put the split that `text` describes to the proof, as workers do."""
    model, _, inputs = model_and_call(name)
    attach(model, text)
    kind = type(model)
    with mock.patch.object(kind, "forward", getattr(kind, "_forward", kind.forward)):
        return prove(model, inputs, dtype, **fields)
