"""What a comparison adds to the status. docs/compare.md describes each key."""

from typing import Literal, TypedDict

State = Literal["queued", "running", "finished", "cancelled", "failed"]
StockIs = Literal["resident", "streamed", "too large"]


class SecondsPerStep(TypedDict):
    plan: float
    stock: float | None


class PeakMemory(TypedDict):
    device: str
    name: str
    plan: int | None  # A side has None for a card on which it does not run.
    stock: int | None


class Result(TypedDict):
    plan: str
    steps: int
    seconds_per_step: SecondsPerStep
    gain: float | None
    stock_is: StockIs
    peak_memory: list[PeakMemory]
    difference: float | None
    notes: list[str]


class Comparison(TypedDict):
    state: State
    run_id: int | None  # While it is queued, a prompt ahead of it may still make a later run.
    stage: str
    progress: float
    message: str | None
    result: Result | None
    report: str | None


class ComparisonStatus(TypedDict):
    cannot_compare: str | None
    comparison: Comparison | None
