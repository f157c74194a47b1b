"""Decides which bases of the `residual` codec a call uses, and whether it starts them afresh."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from ..comm.codecs.residual import BaseBuffers
from .branch_state import Branches, BranchState, Signature, StepInfo


class Bases(BranchState):
    """What one rank has sent and received so far for one branch. A later run may reuse its buffers.

    Attributes:
        current: Whether the buffers belong to this branch, and no call has left them half written.
        lagging: Whether the last call was stale, so that its changes have not been received yet.
        order: What has fixed the order of the last call's messages, beside its signature.
    """

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.buffers = BaseBuffers()
        self.current = self.lagging = False
        self.order: Hashable = None


@dataclass(frozen=True)
class BaseMode:
    """The bases of one call. If it `is_first`, it overwrites them, and else it adds to them."""

    bases: Bases | None = None
    is_first: bool = False


def decide_bases(
    branches: Branches[Bases],
    step_info: StepInfo,
    signature: Signature,
    skipped: bool,
    order: Hashable,
) -> BaseMode:
    """Decide for one call. One that a cache has `skipped` sends nothing, so its bases stay true."""
    bases, known = branches.find(step_info, signature)
    if bases is None:
        return BaseMode()
    was_current = known and bases.current and bases.order == order
    bases.current, bases.order = was_current or not skipped, order
    return BaseMode() if skipped else BaseMode(bases, is_first=not was_current)


def with_staleness(base_mode: BaseMode, stale: bool) -> BaseMode:
    """Add patch parallel's decision to a call's.

    Only a stale call receives the changes that a stale call has sent. A fresh one would lose them,
    and the two ends would differ from then on. So it starts the bases afresh.
    """
    if base_mode.bases is None:
        return base_mode
    loses_changes, base_mode.bases.lagging = base_mode.bases.lagging and not stale, stale
    return replace(base_mode, is_first=base_mode.is_first or loses_changes)
