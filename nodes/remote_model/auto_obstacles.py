"""What rules a plan out for Auto, as clauses for the reason that its node shows."""

from collections.abc import Callable, Mapping, Sequence

from ...parallel_core.layers.attention import OVERRIDE
from ...parallel_core.nested import Inputs
from ...parallel_core.plan import Plan, micro_batches_of, splits_image, token_degree
from ...parallel_core.planning.model_plans import ModelPlans
from ...parallel_core.planning.work import Work
from . import node_names
from .capture_inputs import Step
from .run_proofs import capitalised


def obstacle_to(
    plan: Plan, step: Step, model_plans: ModelPlans, trace: Callable[[Inputs], Work | None]
) -> str | None:
    """Say why the run would be refused under `plan` or fall back to unsplit calls, if so."""
    model_plan = model_plans.checked(Plan())
    if plan.batch > 1 and step.model_patches and not model_plan.has_written_policy:
        nodes = node_names.nodes_of([patch for _, patch in step.model_patches])
        return f"the model patch of {nodes} may mix the pictures of a batch"
    if plan.batch > 1 and OVERRIDE in step.options:
        # Some share a style between the pictures, and no check would see that get lost.
        node = node_names.node_of(step.options[OVERRIDE])
        return f"the attention override of {node} may mix the pictures of a batch"
    if not splits_image(plan):
        return None
    if micro_batches_of(plan) > 1 and (step.has_code or step.is_guided):
        # No proof covers other nodes' code, and no transfer overlaps a ControlNet's residuals.
        return "a ControlNet or a node's code is in the way of micro-batches"
    if model_plan.policy is None:
        return f"{model_plan.family} has no policy, so its image cannot be split"
    if refusal := model_plans.refusal(step.latent.shape, plan):
        return refusal.partition(". ")[0]  # What follows is advice for the Set nodes.
    if unknown := [patch for site, patch in step.model_patches if site not in model_plan.sites]:
        return f"the model patch of {node_names.nodes_of(unknown)} needs all tokens and heads"
    if (work := trace(step.inputs)) is None:
        return f"{model_plan.family} cannot be traced, so no split's speed can be predicted"
    if OVERRIDE in step.options and token_degree(plan) > 1:
        # Another pack's attention needs whole heads and all tokens, as only Ulysses gives.
        heads = min((layer.heads for layer in work.attention), default=0)
        if plan.ulysses < token_degree(plan) or plan.ulysses * plan.tp > heads:
            node = node_names.node_of(step.options[OVERRIDE])
            return f"the attention override of {node} needs all tokens of each head"
    return None


def failures_as_clauses(failed: Mapping[str, str]) -> list[str]:
    """`failed` says how each named split has failed its proof. Equal failures are told once.

    One fault in a policy fails all splits of the tokens alike.
    """
    clauses = []
    for how in dict.fromkeys(failed.values()):
        first, *others = (name for name in failed if failed[name] == how)
        clauses.append(f"{first} {how}")
        if others:
            clauses.append(f"the same goes for {' and '.join(others)}")
    return clauses


def with_clauses(text: str, clauses: Sequence[str]) -> str:
    """Add each of the `clauses` to `text` once, as a sentence."""
    sentences = (f"{capitalised(clause.rstrip('.'))}." for clause in dict.fromkeys(clauses))
    return " ".join([text, *sentences])
