"""What an `Engine` says about its calls. These are plain dicts, since they travel to the host."""

from typing import TypedDict


class CallStats(TypedDict):
    """How one call went on one rank."""

    skipped: bool  # True if the feature cache predicted the blocks.
    stale: bool  # True if it took other ranks' data from the previous step.
    compressed: bool  # True if it sent through a lossy codec. An unsplit call sends nothing so.
    unsplit: bool  # True if the rank computed all tokens, whatever its plan.
    image_tokens: int | None  # Known only if Python ran the call and split its tokens.
    traffic: dict[str, int]  # The fields of `comm.group.Traffic`.
    eager_because: str | None  # Why calls of this kind get no CUDA graph, if they get none.


class EngineReport(TypedDict):
    """What one rank's engine did during one run."""

    # These four count the calls by their `ExecutionMode.name`.
    exact: int
    stale: int
    skipped: int
    unsplit: int
    replayed: int  # How many of those calls a CUDA graph served.
    skipped_steps: list[int]
    compiled: int  # How many graphs `torch.compile` has made in this process.
    cache: str | None  # The feature cache's summary, for the log.
    eager_because: str | None
    traffic: dict[str, dict[str, int]]  # The traffic of one call, for each mode's name.
