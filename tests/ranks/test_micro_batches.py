"""Micro-batches on real ranks: exact against the unsplit model, and really overlapped."""

import copy

import pytest
import torch

from parallel_core import Plan, parallelize
from support.tiny_models import TINY, TRANSFORMERS
from support.tolerance import TOLERANCE, relative_error

full = pytest.mark.full


def pair(name, **fields):
    whole, call = TINY[name]()
    return whole, parallelize(copy.deepcopy(whole), Plan(**fields)), call


def tokens_seen(model, call, path):
    """The call's result, and the most tokens that any linear of one block got at once."""
    seen = []

    def count(_layer, _inputs, output):
        has_batch = output.ndim > 2 or len(output) <= 2
        seen.append((output[0] if has_batch else output).shape[:-1].numel())

    linears = [m for m in model.get_submodule(path).modules() if hasattr(m, "in_features")]
    hooks = [layer.register_forward_hook(count) for layer in linears]
    output = call(model)
    for hook in hooks:
        hook.remove()
    return output, seen


@torch.no_grad()
def check_policy(name, fields):
    whole, part, call = pair(name, **fields)
    last = part.forward._engine.model_plan.blocks[-1].module
    path = next(path for path, module in part.named_modules() if module is last)
    expected, all_tokens = tokens_seen(whole, call, path)
    output, own_tokens = tokens_seen(part, call, path)
    assert relative_error(output, expected) < TOLERANCE
    assert len(own_tokens) > len(all_tokens)


SPLITS = [
    {"ring": 3, "micro_batches": 2},
    {"ulysses": 3, "micro_batches": 2},
    {"tp": 3, "micro_batches": 3},
]


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.parametrize("fields", SPLITS, ids=str)
def test_every_policy_equals_its_model(ranks, name, fields):
    ranks(Plan(**fields).world_size, check_policy, name, fields)
