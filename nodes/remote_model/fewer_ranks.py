"""Fits a plan to a latent that has too few rows or tokens for it, as an upscaler's tile may."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

from ...parallel_core.engine.model_plan import ModelPlan
from ...parallel_core.plan import Plan, describe, token_degree
from ...parallel_core.runtime.job import Job


def fitted_to(
    latent_shape: Sequence[int], job: Job, model_plan: Callable[[Plan], ModelPlan]
) -> tuple[Job, str | None]:
    """Return the job on as many of its ranks as the latent allows, and a warning if that is fewer.

    The first devices are kept, since their workers can go on running.
    """
    plan = job.plan
    obstacle = _obstacle(model_plan(replace(plan, micro_batches=1)), latent_shape)
    if obstacle is None or token_degree(plan) == 1:
        model_plan(plan).check_latent(latent_shape)  # Fewer ranks would not mend these errors.
        return job, None
    fewer = next(p for p in _smaller(plan) if not _obstacle(model_plan(p), latent_shape))
    warning = f"{obstacle}, so this run takes {describe(fewer)}"
    return replace(job, plan=fewer, devices=job.devices[: fewer.world_size]), warning


def _obstacle(model_plan: ModelPlan, latent_shape: Sequence[int]) -> str | None:
    try:
        model_plan.check_latent(latent_shape)
    except ValueError as error:
        return str(error).partition(". ")[0]  # The remedy that follows is not needed.
    return None


def _smaller(plan: Plan) -> list[Plan]:
    """Return the plans with no higher degree of patch, Ulysses or ring, the largest first."""
    plans, degrees = [], (plan.patch, plan.ulysses, plan.ring)
    for patch, ulysses, ring in product(*(range(degree, 0, -1) for degree in degrees)):
        fewer = replace(plan, patch=patch, ulysses=ulysses, ring=ring, micro_batches=1, shares=())
        plans.append(replace(fewer, shares=plan.shares[: fewer.world_size]))
    return sorted(plans, key=token_degree, reverse=True)
