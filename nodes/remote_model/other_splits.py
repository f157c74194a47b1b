"""Names the splits that a model would take, for messages about one that has failed or idles."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from ...parallel_core import nested
from ...parallel_core.plan import Plan, token_degree
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.runtime.job import Call


def split_of_tokens(model_plans: ModelPlans, shape: Sequence[int]) -> list[str]:
    """Name the split of its tokens that suits this model and latent, if it takes one."""
    candidates = {"sequence parallel": Plan(ulysses=2), "patch parallel": Plan(patch=2)}
    return [name for name, plan in candidates.items() if model_plans.allows(shape, plan)][:1]


def splits_in_place_of_cfg(
    model_plans: ModelPlans, plan: Plan, shape: Sequence[int], pictures: int
) -> list[str]:
    """Name the splits that would use the cards of CFG parallel's second half, the best first."""
    rest = replace(plan, cfg=1, shares=(), micro_batches=1)
    names = [_of_degree("batch parallel", plan.batch)] if pictures >= 2 * plan.batch else []
    # Patch and sequence parallel do not combine, so the one that the plan has must grow.
    wider: dict[str, dict[str, Any]] = {}
    if plan.patch == 1:
        wider[_of_degree("sequence parallel", token_degree(plan))] = {"ulysses": 2 * plan.ulysses}
    if plan.ulysses * plan.ring == 1:
        wider[_of_degree("patch parallel", plan.patch)] = {"patch": 2 * plan.patch}
    wider[_of_degree("tensor parallel", plan.tp)] = {"tp": 2 * plan.tp}
    allowed = (name for name in wider if model_plans.allows(shape, replace(rest, **wider[name])))
    return names + list(islice(allowed, 1))


def _of_degree(name: str, present: int) -> str:
    return name if present == 1 else f"{name} of degree {2 * present}"


def advice_for_few_pictures(model_plans: ModelPlans, call: Call, pictures: int, chunks: int) -> str:
    """Say that batch parallel has more parts than there are `pictures`, and what would use them."""
    plan = call.job.plan
    idle = plan.world_size // plan.batch * (plan.batch - pictures)
    names = ["CFG parallel"] if chunks > 1 and plan.cfg == 1 else []
    names += split_of_tokens(model_plans, nested.tensors(call.inputs)[0].shape)
    return (
        f"This run has {'1 picture' if pictures == 1 else f'{pictures} pictures'} for batch "
        f"parallel {plan.batch}, so {idle} of the {plan.world_size} cards "
        f"{'idles' if idle == 1 else 'idle'}. Raise the latent's batch_size to {plan.batch}, or "
        f"use {' or '.join([*names, 'Distri Auto Parallel'])} in Set Batch Parallel's place"
    )
