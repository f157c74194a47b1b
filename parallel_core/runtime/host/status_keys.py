"""The JSON of the status route. docs/api.md describes its keys."""

from typing import Literal, TypedDict

Outcome = Literal["running", "finished", "cancelled", "failed"]
PromptUse = Literal["ran", "cached", "unused", "decoded", "not_reached", "pending"]

STOCK_COMFYUI = "stock ComfyUI"  # This is the plan of a run that uses no worker.
NO_PLAN = "no plan"  # This stands for the plan until one is chosen.


class StepStatus(TypedDict):
    step: int
    seconds: float
    waiting: float
    skipped: bool


class RankShare(TypedDict):
    rank: int
    device: str
    half: int
    tokens: list[float]  # This and `weights` are a start and an end, between 0 and 1.
    weights: list[float]
    pictures: list[float]  # So is this. Both are equal for a rank that gets no picture.
    idle: bool


class RunSummary(TypedDict):
    id: int
    prompt_id: str | None
    outcome: Outcome
    running: bool
    error: str | None
    started: float
    seconds: float
    seconds_per_step: float | None
    step: int
    total_steps: int | None
    model: str
    plan: str
    degrees: dict[str, int]
    devices: list[str]
    working_cards: int
    unsplit_fraction: float
    exact: bool
    approximations: list[str]
    skipped_elsewhere: int
    verified: bool | None  # None means that no call has been split yet.
    proof: str | None
    reason: str | None
    warning: str | None
    warnings: list[str]
    predicted_speedup: float | None
    measured_speedup: float | None
    waiting_is: Literal["measured", "estimated"]
    fast_path: bool
    eager_because: str | None


class RunStatus(RunSummary):
    split: list[RankShare]
    steps: list[StepStatus]


class WorkerStatus(TypedDict):
    rank: int
    device: str
    name: str
    pid: int
    state: str
    memory: dict[str, int] | None


class ErrorStatus(TypedDict):
    message: str
    time: float


class PromptStatus(TypedDict):
    prompt_id: str
    distri: PromptUse


class Snapshot(TypedDict):
    transport: str | None
    workers: list[WorkerStatus]
    run: RunStatus | None
    runs: list[RunSummary]
    last_prompt: PromptStatus | None
    last_error: ErrorStatus | None
    warnings: list[str]
