"""Gives each conditioning branch of a run its own state, from one step to the next."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Generic, NamedTuple, TypeVar

import torch

# State outlives its run, because CUDA graphs hold its addresses. Spare state is bounded by the
# latents' size, on which all ranks agree. This much is about 1 GB of keys and values for SDXL.
_SPARE_LATENT_VALUES = 160_000

# A signature lists the shapes and dtypes of a call's inputs, the latent's first.
Signature = tuple[tuple[torch.Size, Hashable], ...]
# For each position in a context window: the frame that is there, and its weight in the result.
WindowFrames = tuple[tuple[int, float], ...]


class StepInfo(NamedTuple):
    """Where a call stands in a sampling run.

    Attributes:
        run: A number that differs from one run to the next.
        step: The index of the step, from 0.
        time: The call's sigma or timestep. A step can have several.
        branch: A key that tells the conditionings apart, such as cond from uncond.
        between: How far `time` has moved towards the next step, from 0 to 1.
        steps: The length of the whole run, once that is known.
        frames: If the call is one of some context windows that move from step to step, the
            positions of its video, and then those of its audio.
        prompts: The part of `branch` that all such windows share.
    """

    run: int
    step: int
    time: float
    branch: Hashable
    between: float = 0.0
    steps: int | None = None
    frames: tuple[WindowFrames, ...] = ()
    prompts: Hashable = None


class BranchState:
    """One branch's buffers on one rank. Their addresses never change, as CUDA graphs hold them.

    When its branch ends, the state is kept as a spare for a later branch of the same signature.

    Attributes:
        signature: The inputs' shapes, which fix the sizes of the buffers.
        retired: True once the state has been dropped, so that its CUDA graphs must go too.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.retired = False


State = TypeVar("State", bound=BranchState)


class Branches(Generic[State]):
    """Gives a call the state of the same branch, in the same run, at most one step old.

    Each rank has one for its stale data and one for its feature cache, which last from run to run.
    The choice depends on the sequence of calls alone, so all ranks decide alike without talking.
    """

    def __init__(self, make: Callable[[Signature], State]) -> None:
        self._make = make
        self._previous: StepInfo | None = None
        self._repeats: Counter[Hashable] = Counter()
        self._live: dict[Hashable, tuple[State, StepInfo]] = {}
        self._spare: list[State] = []

    def find(self, step_info: StepInfo, signature: Signature) -> tuple[State | None, bool]:
        """Return the state, if this call may have one, and whether its branch used it before."""
        if self._previous is None or step_info[:3] != self._previous[:3]:
            self._repeats.clear()
        self._previous = step_info
        # Tiles and two-call samplers evaluate one branch several times at one time.
        self._repeats[step_info.branch, signature] += 1
        repeat = self._repeats[step_info.branch, signature]
        key = (step_info.branch, signature, repeat)
        # A script's runs are inferred from its timesteps, so a repeat at step 0 may really be the
        # start of another run. Such a call gets no state.
        restarted = step_info.step == 0 and repeat > 1

        for other, (state, last) in list(self._live.items()):
            if restarted or last.run != step_info.run or not 0 <= step_info.step - last.step <= 1:
                self._spare.append(state)
                del self._live[other]
        if restarted:
            return None, False
        known = key in self._live
        state = self._live[key][0] if known else self._claim(signature)
        self._live[key] = (state, step_info)
        return state, known

    def all(self) -> list[State]:
        return [*(state for state, _ in self._live.values()), *self._spare]

    def _claim(self, signature: Signature) -> State:
        for state in self._spare:
            if state.signature == signature:
                self._spare.remove(state)
                return state
        while sum(spare.signature[0][0].numel() for spare in self._spare) > _SPARE_LATENT_VALUES:
            self._spare.pop(0).retired = True
        return self._make(signature)
