"""Tells whether a run repeats an earlier one, so that Auto need not meet the same failure again.

Another seed or text makes no other workflow. A node that is added or bypassed does, as does any
change on the model's way to the sampler, and another size.
"""

import uuid
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .running_prompt import running_node_id, running_prompt

# This has a mark for each execution of a node that has cloned a patcher or one of its ancestors.
# ComfyUI executes a node again only if an input has changed, so equal marks mean an equal model.
History = Mapping[str | None, uuid.UUID]


class WorkflowKey(NamedTuple):
    marks: tuple[uuid.UUID, ...]
    sampler: str | None  # This is the id of the node that samples.
    nodes: frozenset[tuple[str, object]]
    latent_shape: tuple[int, ...]


def after_cloning(history: History) -> History:
    return {**history, running_node_id(): uuid.uuid4()}


def workflow_key(history: History, latent_shape: Sequence[int]) -> WorkflowKey:
    sampler = running_node_id()
    # Many samplers clone the model at each run.
    marks = tuple(mark for node, mark in history.items() if node is None or node != sampler)
    nodes = frozenset((key, node.get("class_type")) for key, node in running_prompt().items())
    return WorkflowKey(marks, sampler, nodes, tuple(latent_shape))


def prompt_has_auto() -> bool:
    """A node may act on a model before Auto does, or on its network, which all clones share."""
    return any(node.get("class_type") == "DistriAutoParallel" for node in running_prompt().values())
